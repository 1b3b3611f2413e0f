"""python -m benchmarks [NAME]...   Run it with nothing else busy on the machine."""

import sys

from benchmarks import detection, emulation, explained, harness, mfu, reading, tuned

BENCHMARKS = {
    "allreduce": tuned.allreduce,
    "train": tuned.train,
    "overhead": harness.overhead,
    "stopping": harness.stopping,
    "links": detection.links,
    "compare": detection.compare,
    "follows": explained.follows,
    "breakdown": explained.breakdown,
    "planted": explained.planted,
    "mfu": mfu.gpt_small,
    "reading": reading.logs,
    "rates": emulation.rates,
    "quickstart": emulation.quickstart,
}

names = sys.argv[1:] or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"error: no benchmark {', '.join(unknown)}: there are {', '.join(BENCHMARKS)}")
met = [each for name in names for each in BENCHMARKS[name]()]
sys.exit(not all(met))
