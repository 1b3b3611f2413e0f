"""Results in a job's log, where they outlive a pod: each is one marked line of JSON."""

import io
import json
import re
from collections.abc import Sequence

from scaling.errors import UsageError
from scaling.messages import say
from scaling.records import storage
from scaling.records.base import Record

_MARK = "SCALING_RESULT"
# Anywhere in a line: kubectl may put a pod's name or a time before them.
_RESULT = re.compile(rf"{_MARK}\s+(\d{{1,9}})\s+(?=\{{)")
_GREETING = re.compile(r"scaling node \d+ of \d+: ")
MARKS = [_RESULT.pattern, _GREETING.pattern]


def greeting(index: int, nodes: int, host: str, ranks: str) -> str:
    """The first line of a node's log."""
    return f"scaling node {index} of {nodes}: {ranks} on {host}"


def marked(records: Sequence[Record]) -> list[str]:
    """Numbered, since a log's last lines may hold them in another order, or not all of them."""
    return [f"{_MARK} {place} {each.model_dump_json()}" for place, each in enumerate(records, 1)]


def results(text: str, source: str) -> list[Record]:
    """Each result once, however many nodes printed it, in the order of the job's programs."""
    whole, cut, places = {}, [], set()
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if mark := _RESULT.search(line):
            places.add(place := int(mark[1]))
            try:
                end = json.JSONDecoder().raw_decode(line, mark.end())[1]
                whole[line[mark.end() : end]] = (place, f"{source}, line {number},")
            except (ValueError, RecursionError):
                cut.append((number, line[mark.end() :].rstrip()))
    for number, start in cut:
        if not any(each.startswith(start) for each in whole):
            say(f"skipped: the result on line {number} of {source} is cut short or damaged")
    if len(places) < max(places, default=0):
        say(f"warning: {source} lacks the job's earlier results: give `kubectl logs` --tail=-1")
    ordered = sorted(whole, key=lambda each: whole[each][0])
    return [record for each in ordered for record in storage.from_json(each, whole[each][1])]


def read(text: str, source: str) -> list[Record]:
    if records := results(text, source):
        return records
    errors = re.findall(r"\berror: (.+)", text)
    why = "the job has not ended, or it ran under Slurm and left its results in a folder"
    if errors:
        why = f"the job said: {errors[-1].strip()}"
    raise UsageError(f"{source} is a job's log with no whole result in it: {why}")
