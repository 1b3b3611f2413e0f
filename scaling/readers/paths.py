"""The paths that reading commands take: a result, a folder of them, or - for standard input."""

import sys
from collections.abc import Iterable
from pathlib import Path

from scaling.errors import UsageError
from scaling.messages import say
from scaling.readers import job_log
from scaling.records import storage
from scaling.records.base import Record


def read(paths: Iterable[str | Path]) -> list[Record]:
    """A run that is given twice, or was copied, counts once: it is not a repeat."""
    records = [record for path in paths for record in _read(path)]
    unique = {
        (getattr(each, "id", None) or index, getattr(each, "started", None)): each
        for index, each in enumerate(records)
    }
    return list(unique.values())


def _read(given: str | Path) -> list[Record]:
    if given == "-":
        return _parse(sys.stdin.buffer.read(), "standard input")
    path = Path(given)
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if not path.is_dir():
        whole = path.name == storage.RESULT
        return storage.load(path) if whole else _parse(path.read_bytes(), str(path))
    records = []
    for result in sorted(path.rglob(storage.RESULT)):
        try:
            records += storage.load(result)
        except UsageError as error:
            say(f"skipped: {error}")
    if not records:
        raise UsageError(f"{path} holds no results: a run or a study writes {storage.RESULT}")
    return records


def _parse(data: bytes, source: str) -> list[Record]:
    text = data.decode(errors="replace")
    if job_log.recognises(text):
        return job_log.read(text, source)
    return storage.from_json(data, source)
