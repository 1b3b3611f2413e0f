"""Progress and messages go to standard error; standard output is kept for results."""

import sys


def say(message: str) -> None:
    sys.stdout.flush()  # a job's log has both streams, and should have them in order
    print(message, file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
