"""`evalray completion`, and what the shell offers after a flag."""

from collections.abc import Callable, Sequence

import click
from click.shell_completion import CompletionItem, get_completion_class

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


def paths(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def one_of(choices: Sequence[str]) -> Completer:
    return lambda _, __, typed: [CompletionItem(one) for one in choices if one.startswith(typed)]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete commands, flags and values.

    \b
    bash: evalray completion bash >> ~/.bashrc
    zsh:  evalray completion zsh >> ~/.zshrc
    fish: evalray completion fish > ~/.config/fish/completions/evalray.fish
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(context.find_root().command, {}, "evalray", "_EVALRAY_COMPLETE").source())
