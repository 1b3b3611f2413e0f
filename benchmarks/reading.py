"""How long `show` takes over large logs and results, and how much memory it needs."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.launches import verdict
from tests.outputs import FOOTER, debug, opening, row

_LARGE_BYTES = 100_000_000
_CALL = (
    "AllReduce: opCount 1f sendbuff 0x7f20000000 recvbuff 0x7f40000000 count 2097152 datatype 7 "
    "op 0 root 0 comm 0x55d5f5ac09e0 [nranks=16] stream 0x55d5f4d50b20"
)
_CHANNELS = debug(
    *(
        f"Channel {channel:02}/0 : {rank}[{rank % 8}] -> {(rank + 1) % 16}[{(rank + 1) % 8}] "
        "[send] via NET/IB/0/GDRDMA"
        for channel in range(32)
        for rank in range(16)
    )
)


def logs() -> Iterator[bool]:
    draw = random.Random(0)

    def table() -> str:
        """No two are alike, so that nothing is gained by remembering rows."""
        rates = {2**power: min(180, 2**power / 1e5) for power in range(3, 35)}
        return "".join(row(size, r * draw.uniform(0.9, 1), 1.875) for size, r in rates.items())

    def usual() -> str:
        return opening(nodes=2) + _CHANNELS + table() + FOOTER

    def sweep() -> str:
        return opening() + table() + FOOTER

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "nccl.log")
        log.write_text(usual())
        seconds = min(_show(log)[0] for _ in range(3))
        yield verdict("show, a usual log", f"{seconds:.2f} s", "1 s", seconds < 1)

        _fill(log, lambda: opening(nodes=2) + debug(_CALL) * 50_000 + table() + FOOTER)
        yield _large("a line for every call", _show(log))
        _fill(log, usual)
        yield _large("many runs with debug lines", _show(log))
        _fill(log, table, opening(), FOOTER)
        yield _large("the rows of one run", _show(log))
        _fill(log, sweep)
        yield _large("many sweeps", whole := _show(log))
        for flag in "--json", "--csv":
            yield _large(f"many sweeps, {flag}", _show(log, flag))
        _fill(log, sweep, size_bytes=_LARGE_BYTES // 10)
        yield _tenfold("sweeps", _show(log), whole)


def results() -> Iterator[bool]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")

        def shown(kind: str, **fields: object) -> tuple[float, float]:
            # A child's peak memory starts from its parent's, so this process must stay small.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(_save, result.parent, kind, fields).result()
            return _show(result)

        for what, kind, fields in [
            ("collective", "collective", {}),
            ("128 groups", "collective", {"group": "node"}),
            ("train", "train", {"slow": 10}),
            ("links", "links", {"slow": 10}),
        ]:
            seconds, megabytes = shown(kind, **fields)
            figure = (
                f"{seconds:.1f} s, {megabytes:.0f} MB; file {result.stat().st_size / 1e6:.0f} MB"
            )
            met = seconds < 10 and megabytes < 1000
            yield verdict(f"show, 1,024 ranks: {what}", figure, "10 s, 1 GB", met)
        yield _tenfold("ranks", shown("collective", nodes=13), shown("collective", nodes=130))


def _save(folder: Path, kind: str, fields: dict[str, object]) -> None:
    from scaling.records import storage
    from tests import large

    storage.save(getattr(large, kind)(**fields), folder)


def _fill(
    log: Path,
    piece: Callable[[], str],
    start: str = "",
    end: str = "",
    size_bytes: int = _LARGE_BYTES,
) -> None:
    with log.open("w") as file:
        written = file.write(start)
        while written < size_bytes:
            written += file.write(piece())
        file.write(end)


def _large(what: str, cost: tuple[float, float]) -> bool:
    seconds, megabytes = cost
    figure, met = f"{seconds:.1f} s, {megabytes:.0f} MB", seconds < 15 and megabytes < 300
    return verdict(f"show, 100 MB: {what}", figure, "15 s, 300 MB", met)


def _tenfold(what: str, small: tuple[float, float], large: tuple[float, float]) -> bool:
    longer, more = large[0] / small[0], large[1] / small[1]
    figure = f"{longer:.1f} times the time, {more:.1f} the memory"
    return verdict(f"show, ten times the {what}", figure, "12 times", max(longer, more) <= 12)


def _show(path: Path, *flags: str) -> tuple[float, float]:
    began = time.monotonic()
    command = [sys.executable, "-m", "scaling", "show", *flags, str(path)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("error: show failed")
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6
