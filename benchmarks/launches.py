"""Starting the product and its baselines, and setting a figure beside its target."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

PLAIN = Path(__file__).parent / "plain"


def python(*arguments: object, check: bool = True) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if check and done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def torchrun(ranks: int, *arguments: object) -> str:
    return python("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *arguments)


def product(ranks: int, program: str, *overrides: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        torchrun(ranks, "-m", f"scaling.{program}", *overrides, f"out={out}")
        return json.loads(Path(out, "result.json").read_text())


def study(*overrides: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as out:
        python("-m", "scaling", "study", *overrides, f"out={out}")
        return json.loads(python("-m", "scaling", "show", "--json", out))["records"]


def alternate(
    ours: Callable[[], dict[str, float]], plain: Callable[[], dict[str, float]], launches: int = 7
) -> dict[str, tuple[float, float, float]]:
    """For each name the median of our times, of the plain ones, and of their ratios."""
    pairs = []
    for launch in range(launches):
        # Each side goes first in turn, so that drift favours neither.
        pairs.append((ours(), plain()) if launch % 2 else (plain(), ours())[::-1])
    return {
        name: (
            median(a[name] for a, _ in pairs),
            median(b[name] for _, b in pairs),
            median(a[name] / b[name] for a, b in pairs),
        )
        for name in pairs[0][1]
    }


def verdict(what: str, figure: str, target: str, met: bool) -> bool:
    print(f"{what:<42}{figure:<46}{target:<18}{'met' if met else 'MISSED'}", flush=True)
    return met
