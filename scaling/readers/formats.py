"""Tells a file's format by its content. A new format is a row in one of the two tables."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from scaling.errors import UsageError
from scaling.messages import say
from scaling.readers import job_log, ports, smi, throughput, trace
from scaling.readers.nccl_tests import dump, log
from scaling.readers.text import UNREADABLE, uncoloured
from scaling.records import storage
from scaling.records.base import Importable, Record

READ = (
    "results, nccl-tests text or JSON, NCCL debug logs, nvidia-smi topo -m, nvlink -s and -L, "
    "ibstat, ibstatus, ibv_devinfo, PyTorch profiler traces, and CSV with gpus and throughput"
)


class UnknownFormat(UsageError):
    def __init__(self, source: str, why: str) -> None:
        super().__init__(f"{source} {why}. The formats are: {READ}")
        self.brief = f"{source} {why}"


@dataclass(frozen=True)
class Text:
    marks: Sequence[str]  # patterns; those that begin with plain text are found much faster
    read: Callable[[Iterable[str], str], list[Record]]
    alone: bool = False  # the rest of such a text only repeats its records


@dataclass(frozen=True)
class Json:
    name: str
    recognises: Callable[[Any], bool]
    read: Callable[[Any, str], list[Record]]


# One text may hold the output of several tools, as a job's log does.
TEXTS = [
    Text(job_log.MARKS, lambda lines, source: job_log.read("".join(lines), source), alone=True),
    Text(log.MARKS, log.read),
    Text(smi.MATRIX_MARKS, smi.read_matrices),
    Text(smi.LIST_MARKS, smi.read_lists),
    Text(ports.MARKS, ports.read),
    Text(throughput.MARKS, throughput.read),
]
JSONS = [
    Json("profiler trace", trace.recognises, trace.read),
    Json("nccl-tests JSON file", dump.recognises, dump.read),
]

_JSON = re.compile(r'\s*\{\s*"')
_CHUNK = 2**20


def read(file: IO[bytes], source: str) -> list[Record]:
    """`file` is gone through several times, and a log is never held whole."""
    packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    data: Any = gzip.GzipFile(fileobj=file) if packed else file
    try:
        with io.TextIOWrapper(data, encoding="utf-8-sig", errors="replace") as text:
            records = _read(text, source)
    except (EOFError, zlib.error, gzip.BadGzipFile, csv.Error) as error:
        raise UsageError(f"{source} is damaged or cut short: {error}") from None
    imported = [r for r in records if isinstance(r, Importable) and r.origin == "imported"]
    for record in imported:
        record.source = record.source or source
    # Said here too, since a CSV or a comparison has no place for a record's warnings.
    for warning in dict.fromkeys(w for each in imported for w in getattr(each, "warnings", [])):
        if UNREADABLE in warning:
            say(f"warning: {source}: {warning}")
    return records


def _read(text: IO[str], source: str) -> list[Record]:
    start = text.read(4096)
    if not start or (start.isspace() and len(start) < 4096):
        raise UnknownFormat(source, "is empty")
    if "\0" in start:
        raise UnknownFormat(source, "is binary, or text that is not UTF-8")
    if _JSON.match(start) and (records := _read_json(text, source)):
        return records
    found = _marked(text)
    records = [record for each in found for record in each.read(_lines(text), source)]
    if not records:
        raise UnknownFormat(source, "is in no format that is read")
    return records


def _read_json(text: IO[str], source: str) -> list[Record]:
    text.seek(0)
    whole = text.read()
    try:
        data = json.loads(whole, strict=False, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # a log whose first line happens to be JSON
            return []
        raise UsageError(f"{source} is JSON that is damaged or cut short: {error}") from None
    for each in JSONS:
        if each.recognises(data):
            try:
                return each.read(data, source)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
                raise UsageError(f"{source} is a damaged {each.name} ({cause})") from None
    if "format" not in data and "records" not in data:
        raise UnknownFormat(source, "is JSON in no format that is read")
    return storage.from_json(whole, source)


def _marked(text: IO[str]) -> list[Text]:
    text.seek(0)
    found: list[Text] = []
    while chunk := text.read(_CHUNK) + text.readline():
        for each in TEXTS:
            if each not in found and any(re.search(mark, chunk) for mark in each.marks):
                found.append(each)
    return [each for each in found if each.alone] or [each for each in TEXTS if each in found]


def _lines(text: IO[str]) -> Iterator[str]:
    text.seek(0)
    # A page that a log was copied from keeps its columns with no-break spaces.
    return (uncoloured(line).replace("\xa0", " ") for line in text)
