"""One program's ranks on this node, under a torchrun that can be ended at any moment."""

import logging
import multiprocessing
import signal
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from pydantic import BaseModel
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from scaling.errors import gist
from scaling.node import peers
from scaling.node.place import Place
from scaling.records import storage
from scaling.runtime.launch import host_name

_GRACE_S = 10


class Outcome(BaseModel):
    status: int = 0  # as an exit status
    cause: str | None = None
    killed: bool = False  # from outside, so this is no mere echo of another node's failure


class Ranks:
    """`link` can be read once they have ended."""

    def __init__(
        self, place: Place, count: int, port: int, command: Sequence[str], folder: Path
    ) -> None:
        # A static rendezvous: c10d's guesses whether this host is the one named, often wrongly.
        flags = [f"--nnodes={place.nodes}", f"--node-rank={place.index}", "--max-restarts=0"]
        flags += [f"--nproc-per-node={count}", "--rdzv-backend=static"]
        flags += [f"--master-addr={place.address}", f"--master-port={port}"]
        flags += [each.replace("$", "$$") for each in command]  # torchrun reads templates
        # Forked, so that torch is not imported again for each program.
        context = multiprocessing.get_context("fork")
        self.link, theirs = context.Pipe(duplex=False)
        self._agent = context.Process(target=_agent, args=(flags, folder, theirs))
        self._agent.start()
        theirs.close()

    def outcome(self) -> Outcome:
        if isinstance(heard := peers.receive(self.link, Outcome), Outcome):
            return heard
        return Outcome(status=1, cause=f"torchrun on {host_name()} died", killed=True)

    def end(self) -> None:
        processes = []
        with suppress(psutil.Error):
            processes = psutil.Process(self._agent.pid).children(recursive=True)
        self._agent.terminate()
        # While it waits for other nodes, torchrun is deaf to signals, and has no ranks to end.
        self._agent.join(_GRACE_S if processes else 1)
        self._agent.kill()
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        self._agent.join()


def _agent(arguments: list[str], folder: Path, link: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    logging.disable(logging.ERROR)  # torchrun's account of a failure buries the ranks' own
    host, outcome = host_name(), Outcome()
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except ChildFailedError as error:
        outcome = _failure(error, host, folder)
    except SignalException as error:
        cause = f"torchrun on {host} was ended by {error.sigval.name}"
        outcome = Outcome(status=1, cause=cause, killed=True)
    except Exception as error:
        cause = f"torchrun on {host} failed: {gist(error)}"
        outcome = Outcome(status=1, cause=cause)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # torchrun leaves its handler behind
    peers.send(link, outcome)


def _failure(error: ChildFailedError, host: str, folder: Path) -> Outcome:
    codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
    if 2 in codes.values():
        return Outcome(status=2)  # bad input, of which the ranks have spoken
    # torchrun itself ends the survivors with SIGTERM, so any other ending says more.
    rank = min(codes, key=lambda rank: (codes[rank] == -signal.SIGTERM, codes[rank]))
    if codes[rank] < 0:
        cause = f"rank {rank} on {host} was killed by {error.failures[rank].signal_name()}"
        return Outcome(status=1, cause=cause, killed=True)
    cause = storage.cause_in(folder) or f"rank {rank} on {host} exited with status {codes[rank]}"
    return Outcome(status=1, cause=cause)
