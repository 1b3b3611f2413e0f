"""python -m scaling.node [PROGRAM]... [KEY=VALUE]..."""

import os
import signal
import sys

from scaling.errors import RunError, UsageError
from scaling.messages import say
from scaling.node.job import Job
from scaling.node.place import locate


def _cancel(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends several, and there is work to save
    raise KeyboardInterrupt


def main(arguments: list[str]) -> int:
    # A container's first process ignores the signals that it has no handler for.
    signal.signal(signal.SIGTERM, _cancel)
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        # A pod's log joins the two streams in pieces of 16 KiB, so a message could tear a result.
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    programs = list(dict.fromkeys(each for each in arguments if "=" not in each))
    overrides = [each for each in arguments if "=" in each]
    try:
        place = locate(os.environ)
        job = Job(place, programs or ["allreduce", "train"], overrides)
        return job.follow() if place.index else job.lead()
    except (UsageError, RunError, OSError) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        say("error: the job was cancelled, or ran out of time")
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
