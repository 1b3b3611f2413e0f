"""Whether planted faults on emulated links are found, and healthy links left alone."""

import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.launches import python, verdict
from scaling.study.plan import make_plan
from scaling.study.runner import execute


def links() -> Iterator[bool]:
    def named(slow: int | None) -> list[list[int]]:
        (run,) = make_plan(["experiment=links", "emulate.rate=200mbit", "study.ranks=[8]"]).runs
        if slow is not None:
            run.assignment.emulation.rank_rates_bits_per_s[slow] /= 2
        with tempfile.TemporaryDirectory() as folder:
            return [suspect.ranks for suspect in execute(run, Path(folder)).suspects]

    found = sum(named(trial % 8) == [[trial % 8]] for trial in range(10))
    yield verdict("links names the rank at half rate", f"{found} of 10", "10", found == 10)
    quiet = sum(not named(None) for _ in range(10))
    yield verdict("links names nobody when healthy", f"{quiet} of 10", "at least 9", quiet >= 9)


def compare() -> Iterator[bool]:
    """Each side is three launches, drawn from 12 at the full rate or 6 at 85% of it."""
    with tempfile.TemporaryDirectory() as scratch:
        pools = {}
        for rate, count in (("200mbit", 12), ("170mbit", 6)):
            sweep = ["experiment=collectives", "study.ranks=[2]", "sizes.factor=8", "sizes.max=2M"]
            out = Path(scratch, rate)
            sweep += [f"emulate.rate={rate}", f"study.repeats={count}", f"out={out}"]
            python("-m", "scaling", "study", *sweep)
            pools[rate] = sorted(out.glob("runs/*/result.json"))
        draw = random.Random(0).sample
        sixes = [draw(pools["200mbit"], 6) for _ in range(20)]
        alarms = sum(_slower(six[:3], six[3:]) for six in sixes)
        yield verdict("compare: same called slower", f"{alarms} of 20", "at most 1", alarms <= 1)
        caught = sum(_slower(*(draw(pool, 3) for pool in pools.values())) for _ in range(10))
        yield verdict("compare: 15% slower caught", f"{caught} of 10", "at least 9", caught >= 9)
        alarms = sum(_slower(six[:1], six[1:2]) for six in sixes)
        yield verdict("the same, one launch a side", f"{alarms} of 20", "at most 1", alarms <= 1)
        caught = sum(_slower(*(draw(pool, 1) for pool in pools.values())) for _ in range(10))
        yield verdict("15% slower, one launch a side", f"{caught} of 10", "at least 9", caught >= 9)


def _slower(before: list[Path], after: list[Path]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        for side, results in (("before", before), ("after", after)):
            for result in results:
                folder = Path(scratch, side, result.parent.name)
                folder.mkdir(parents=True)
                (folder / result.name).write_bytes(result.read_bytes())
        command = [sys.executable, "-m", "scaling", "compare", "before", "after"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if done.stderr:
        sys.exit(done.stderr)
    return done.returncode == 1
