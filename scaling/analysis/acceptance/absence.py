"""The nodes that did not answer, from what the others said as they gave up."""

import re
from collections.abc import Sequence

from scaling.messages import counted
from scaling.records.acceptance import Check, Paid
from scaling.records.runs import Run
from scaling.records.silence import silent_in

# The words of node/peers.py and node/job.py.
_NODES = re.compile(r"node ([\d, ]*\d)(?: of \d+| \(\S+\))? (?:did not (?:start|answer)|has gone)")
# A connection that was closed, where a cut link gives only silence. From runtime/causes.py too.
_ENDED = re.compile(r"has gone|: it died")
_NAME = "every node answers"


def roll_call(paid: Paid, runs: Sequence[Run], errors: Sequence[str]) -> Check:
    failed = [run for run in runs if run.status != "ok"]
    if runs and not failed:
        details = [f"{counted(runs[0].nodes or 0, 'node')} ended {counted(len(runs), 'run')}"]
        return Check(name=_NAME, outcome="pass", details=details)
    said = [*(run.error or "" for run in failed), *errors]
    silent, quoted = _silent(paid, said)
    if not silent:  # the fault may as well be in the job as in the cluster
        details = [f"a run failed, and no node can be named for it: {each}" for each in said[:1]]
        return Check(name=_NAME, outcome="incomplete", details=details or ["not run"])
    named = [_name(node, paid, failed[0] if failed else None) for node in silent]
    verdict = [f"{each} did not answer" for each in named]
    if paid.nodes == 2 and silent == [0, 1]:
        verdict = [f"{named[0]} and {named[1]} could not reach each other"]
    return Check(name=_NAME, outcome="fail", details=[*verdict, f"the run said: {quoted}"])


def _silent(paid: Paid, said: Sequence[str]) -> tuple[list[int], str]:
    """The nodes, and the words that name them."""
    each_node = max(1, paid.gpus)
    reports = [(_nodes_in(each), each) for each in said]
    if not any(nodes for nodes, _ in reports):
        reports = [(sorted({r // each_node for r in silent_in(each)}), each) for each in said]
    reports = [(nodes, words) for nodes, words in reports if nodes and nodes[-1] < paid.nodes]
    # Everyone waits for the first, so the first's own account of whom it missed counts most.
    nodes, words = min(reports, key=lambda each: each[0] == [0], default=([], ""))
    if paid.nodes > 1 and {*range(1, paid.nodes)} <= {*nodes} and not _ENDED.search(words):
        return [0] if paid.nodes > 2 else [0, 1], words  # it heard from nobody
    return nodes, words


def _nodes_in(error: str) -> list[int]:
    return sorted({int(each) for found in _NODES.findall(error) for each in found.split(",")})


def _name(node: int, paid: Paid, run: Run | None) -> str:
    """A node that never started has told nobody its host's name."""
    each = max(1, paid.gpus)
    first, last = node * each, (node + 1) * each - 1
    ranks = f"rank {first}" if each == 1 else f"ranks {first} to {last}"
    if run and run.ranks:
        return f"{run.ranks[first].node or run.ranks[first].host} ({ranks})"
    return f"node{node} ({ranks})" if run and run.emulation else f"node {node} of the job ({ranks})"
