"""python -m benchmarks [NAME]...   Run it with nothing else busy on the machine."""

import sys

from benchmarks import emulation, tuned

BENCHMARKS = {
    "allreduce": tuned.allreduce,
    "train": tuned.train,
    "rates": emulation.rates,
    "quickstart": emulation.quickstart,
}

names = sys.argv[1:] or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"error: no benchmark {', '.join(unknown)}: there are {', '.join(BENCHMARKS)}")
met = [each for name in names for each in BENCHMARKS[name]()]
sys.exit(not all(met))
