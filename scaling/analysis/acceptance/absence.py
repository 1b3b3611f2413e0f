"""The nodes that did not answer, from what the others said as they gave up."""

import re
from collections.abc import Sequence

from scaling.messages import counted
from scaling.records.acceptance import Check, Paid
from scaling.records.runs import Run

# The words of runtime/control.py and of node/peers.py.
_RANKS = re.compile(r"no word from rank ([\d, ]*\d)(?: and (?P<more>\d+) more)?")
_NODES = re.compile(r"node ([\d, ]*\d)(?: of \d+)? did not (?:start|answer)")
_NAME = "every node answers"


def roll_call(paid: Paid, runs: Sequence[Run], errors: Sequence[str]) -> Check:
    failed = [run for run in runs if run.status != "ok"]
    if runs and not failed:
        details = [f"{counted(runs[0].nodes or 0, 'node')} ended {counted(len(runs), 'run')}"]
        return Check(name=_NAME, outcome="pass", details=details)
    said = [*(run.error or "" for run in failed), *errors]
    silent = _silent(paid, said)
    if not silent:  # the fault may as well be in the job as in the cluster
        details = [f"a run failed, and no node can be named for it: {each}" for each in said[:1]]
        return Check(name=_NAME, outcome="incomplete", details=details or ["not run"])
    named = [_name(node, paid, failed[0] if failed else None) for node in silent]
    verdict = [f"{each} did not answer" for each in named]
    if paid.nodes == 2 and silent == [0, 1]:
        verdict = [f"{named[0]} and {named[1]} could not reach each other"]
    quoted = next(each for each in said if _RANKS.search(each) or _NODES.search(each))
    return Check(name=_NAME, outcome="fail", details=[*verdict, f"the run said: {quoted}"])


def _silent(paid: Paid, said: Sequence[str]) -> list[int]:
    for pattern, each_node in ((_NODES, 1), (_RANKS, max(1, paid.gpus))):
        reports = [found for each in said if (found := pattern.search(each))]
        # Everyone waits for the first, so the first's own account of whom it missed counts most.
        for found in sorted(reports, key=lambda each: each[1] == "0"):
            numbers = [int(each) for each in found[1].split(",")]
            missing = len(numbers) + int(found.groupdict().get("more") or 0)
            if paid.nodes > 1 and missing >= (paid.nodes - 1) * each_node and found[1] != "0":
                return [0] if paid.nodes > 2 else [0, 1]  # it heard from nobody
            return sorted({number // each_node for number in numbers})
    return []


def _name(node: int, paid: Paid, run: Run | None) -> str:
    """A node that never started has told nobody its host's name."""
    each = max(1, paid.gpus)
    first, last = node * each, (node + 1) * each - 1
    ranks = f"rank {first}" if each == 1 else f"ranks {first} to {last}"
    if run and run.ranks:
        return f"{run.ranks[first].node or run.ranks[first].host} ({ranks})"
    return f"node{node} ({ranks})" if run and run.emulation else f"node {node} of the job ({ranks})"
