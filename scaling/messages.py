"""Progress and messages go to standard error; standard output is kept for results."""

import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
