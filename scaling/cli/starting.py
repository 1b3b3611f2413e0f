"""What the commands that start runs have in common."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from scaling.config.compose import settings_help
from scaling.messages import say


class WithSettings(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(f"\n{settings_help()}\n")


def again(out: Path) -> str:
    return f"run the same command with {shlex.quote(f'out={out}')}"


@contextmanager
def stoppable(what: str, out: Path) -> Iterator[None]:
    """The runner makes a scheduler's signal, or a closed terminal, act like Ctrl-C."""
    try:
        yield
    except KeyboardInterrupt:
        say(f"Stopped. To finish the {what}, {again(out)}")
        sys.exit(130)
