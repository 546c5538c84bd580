"""The command line: parse, call the API, print."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NoReturn

import click

from evalray import __version__
from evalray._util.junit import recording, write_to
from evalray._util.process import collect_garbage_rarely
from evalray._util.terminal import MessageHandler, printable, stderr
from evalray.cli.audit import audit
from evalray.cli.blocklist import blocklist
from evalray.cli.compare import compare
from evalray.cli.doctor import doctor
from evalray.cli.export import export
from evalray.cli.options import completion
from evalray.cli.report import report
from evalray.cli.serve import serve
from evalray.cli.suites import demo_command, eval_command, run, suite_command
from evalray.cli.unlearn import unlearn
from evalray.data.notices import collecting
from evalray.errors import EvalrayError, InputError, describe
from evalray.suites import SUITES

_INTERRUPTED = 130
_TYPED = "evalray.arguments"


class _Commands(click.Group):
    """The suite of an installed package is imported only for its own command, and for --help."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *SUITES})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and cmd_name in SUITES:
            return suite_command(cmd_name)
        return self.commands.get(cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_TYPED] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Errors become a message and an exit code. EVALRAY_DEBUG=1 shows the traceback."""
        try:
            # A run's notes also tell of what was read before it began, such as --config.
            with collecting(), recording():
                try:
                    return super().invoke(ctx)
                except (click.UsageError, InputError):
                    write_to(_typed_junit(ctx.meta[_TYPED]))
                    raise
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            _leave(
                "Interrupted. Nothing that was saved is lost; run the command again.", _INTERRUPTED
            )
        except Exception as error:
            if os.environ.get("EVALRAY_DEBUG"):
                raise
            if isinstance(error, EvalrayError):
                _leave(f"Error: {error}", error.exit_code)
            _leave(f"Error: {describe(error)}\nSet EVALRAY_DEBUG=1 to see where it came from.", 1)


def _typed_junit(arguments: Sequence[str]) -> str | None:
    """A command that stops before its flags are read must not leave earlier passes in the file."""
    file = None
    for word, following in zip_longest(arguments, arguments[1:]):
        if word == "--junit" and following and not following.startswith("-"):
            file = following
        elif word.startswith("--junit="):
            file = word.partition("=")[2]
    return file


def _leave(message: str, code: int) -> NoReturn:
    stderr.print(printable(message), style="red")
    sys.exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="evalray")
def cli() -> None:
    """Audit what a language model does with text. Start with `evalray demo`."""
    logger = logging.getLogger("evalray")
    logger.handlers, logger.propagate = [MessageHandler()], False
    logger.setLevel(logging.INFO)


_OTHERS = (run, audit, unlearn, serve, blocklist, report, compare, export, doctor, completion)
for command in (demo_command(), *map(suite_command, SUITES.built_in), eval_command(), *_OTHERS):
    cli.add_command(command)


def main(arguments: Sequence[str] | None = None) -> None:
    # `ray job stop` and Kubernetes send this; it should end a run as tidily as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    collect_garbage_rarely()
    cli.main(arguments, prog_name="evalray", max_content_width=100)
