"""How long `show` takes over an nccl-tests log, and how much memory it needs."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.launches import verdict
from tests.outputs import FOOTER, debug, opening, row

_LARGE_BYTES = 100_000_000
_CALL = (
    "AllReduce: opCount 1f sendbuff 0x7f20000000 recvbuff 0x7f40000000 count 2097152 datatype 7 "
    "op 0 root 0 comm 0x55d5f5ac09e0 [nranks=16] stream 0x55d5f4d50b20"
)


def logs() -> Iterator[bool]:
    table = "".join(row(2**power, min(180, 2**power / 1e5), 1.875) for power in range(3, 34))
    channels = debug(
        *(
            f"Channel {channel:02}/0 : {rank}[{rank % 8}] -> {(rank + 1) % 16}[{(rank + 1) % 8}] "
            "[send] via NET/IB/0/GDRDMA"
            for channel in range(32)
            for rank in range(16)
        )
    )
    usual = opening(nodes=2) + channels + table + FOOTER
    seconds = min(_show(usual, 1)[0] for _ in range(3))
    yield verdict("show, a usual log", f"{seconds:.2f} s", "1 s", seconds < 1)
    for what, text in {
        "a line for every call": opening(nodes=2) + debug(_CALL) * 50_000 + table + FOOTER,
        "many runs with debug lines": usual,
    }.items():
        seconds, megabytes = _show(text, -(-_LARGE_BYTES // len(text)))
        figure, met = f"{seconds:.1f} s, {megabytes:.0f} MB", seconds < 15 and megabytes < 300
        yield verdict(f"show, 100 MB: {what}", figure, "15 s, 300 MB", met)


def _show(text: str, times: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "nccl.log")
        with log.open("w") as file:
            file.writelines([text] * times)
        began = time.monotonic()
        command = [sys.executable, "-m", "scaling", "show", str(log)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("error: show failed")
        return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6
