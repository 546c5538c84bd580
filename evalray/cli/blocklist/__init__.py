"""`evalray blocklist`: build, change, query and describe a blocklist."""

import click

from evalray.cli.blocklist.changing import add, build, copy, remove, restore
from evalray.cli.blocklist.inspecting import check, info


@click.group(commands=[build, add, remove, check, info, copy, restore])
def blocklist() -> None:
    """Manage the protected text that MemFree blocks and longest_quote searches.

    Wherever a command takes FILE, redis://HOST:PORT[/DB][?name=NAME] serves too.
    """
