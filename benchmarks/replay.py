"""Whether a step over an emulated link is predicted from one rank and that link's curve."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.launches import python, verdict

RATES = ["50mbit", "100mbit", "200mbit", "400mbit", "800mbit"]
_EXPERIMENT = f"experiment={Path(__file__).with_suffix('.yaml')}"


def two_ranks() -> Iterator[bool]:
    """Each rate's runs follow each other, so that the machine's drift falls on all of them."""
    errors: dict[str, list[float]] = {"with a breakdown": [], "without": []}
    for rate in RATES:
        with tempfile.TemporaryDirectory() as out:
            python("-m", "scaling", "study", _EXPERIMENT, f"emulate.rate={rate}", f"out={out}")
            planned = json.loads(Path(out, "plan.json").read_text())["runs"]
            link, plain, real, detailed = (Path(out, "runs", run["id"]) for run in planned)
            real_s = _step_s("show", real)
            for found, one in zip(errors.values(), (detailed, plain), strict=True):
                found.append(_step_s("predict", one, link, "--ranks=2") / real_s - 1)
    for name, found in errors.items():
        mean = fmean(map(abs, found))
        figure = f"{mean:.1%}: " + " ".join(f"{each:+.1%}" for each in found)
        yield verdict(f"step time, {name}", figure, "at most 10%", mean <= 0.1)


def _step_s(*arguments: object) -> float:
    (run,) = json.loads(python("-m", "scaling", *arguments, "--json"))["records"]
    return run["step_time_s"]
