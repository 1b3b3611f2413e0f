"""Tells a file's format by its content. A new format is a row in one of the two tables."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

from scaling.errors import UsageError
from scaling.messages import counted, say
from scaling.readers import job_log, ports, smi, throughput, trace
from scaling.readers.nccl_tests import dump, log
from scaling.readers.text import UNREADABLE, uncoloured
from scaling.records import limits, storage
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
    read: Callable[[Iterable[str], str], Iterable[Record]]


@dataclass(frozen=True)
class Json:
    name: str
    recognises: Callable[[Any], bool]
    read: Callable[[Any, str], list[Record]]


# One text may hold the output of several tools, as a job's log does.
_RESULTS = Text(job_log.MARKS, lambda lines, source: job_log.read("".join(lines), source))
_LOG = Text(log.MARKS, log.read)
TEXTS = [
    _RESULTS,
    _LOG,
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
_DAMAGE = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_CHUNK = 2**20
_LONGEST_LINE = 4_000  # some patterns take the square of its length, and int() 4,300 digits


def read(file: IO[bytes], source: str) -> Iterator[Record]:
    """`file` is gone through several times, and a log is never held whole.

    A file that is refused is refused before its first record.
    """
    source = source.encode(errors="replace").decode()  # a file's name need not be UTF-8
    said = set()
    try:
        for record in _read(file, source):
            if isinstance(record, Importable) and record.origin == "imported":
                record.source = record.source or source
                # Said here too, since what is made from a record has no place for its warnings.
                for warning in getattr(record, "warnings", []):
                    if (UNREADABLE in warning or record.kind == "train") and warning not in said:
                        say(f"warning: {source}: {warning}")
                        said.add(warning)
            yield record
    except (EOFError, zlib.error, gzip.BadGzipFile, csv.Error) as error:
        raise UsageError(f"{source} is damaged or cut short: {error}") from None


def _read(file: IO[bytes], source: str) -> Iterator[Record]:
    packed = file.read(2) == b"\x1f\x8b"
    stored_bytes = file.seek(0, io.SEEK_END)
    file.seek(0)
    data: Any = gzip.GzipFile(fileobj=file) if packed else file
    with io.TextIOWrapper(data, encoding="utf-8-sig", errors="replace") as text:
        start = text.read(4096)
        if not start or (start.isspace() and len(start) < 4096):
            raise UnknownFormat(source, "is empty")
        if "\0" in start:
            raise UnknownFormat(source, "is binary, or text that is not UTF-8")
        limit = limits.JSON if _JSON.match(start) else limits.TEXT
        limit.check(stored_bytes, source)
        if packed:
            text.seek(0)
            for _ in limit.chunks(data, f"{source}, unpacked,"):
                pass
        records = _read_json(text, source) if limit is limits.JSON else []
        yield from records or _read_text(text, source)


def _read_text(text: IO[str], source: str) -> Iterator[Record]:
    found = _marked(text)
    if _RESULTS in found:  # the rest of such a text only repeats its results
        text.seek(0)
        yield from _RESULTS.read(map(uncoloured, text), source)
        return
    cut: set[int] = set()
    # These may refuse the file, and so are done before the log's first run is handed on.
    others = [r for each in found if each is not _LOG for r in each.read(_lines(text, cut), source)]
    records = chain(_LOG.read(_lines(text, cut), source) if _LOG in found else (), others)
    if (first := next(records, None)) is None:
        raise UnknownFormat(source, "is in no format that is read")
    yield first
    yield from records
    if cut:
        say(
            f"warning: {source}: only the first {_LONGEST_LINE:,} characters of "
            f"{counted(len(cut), 'line')} were read, from line {min(cut)} on"
        )


def _read_json(text: IO[str], source: str) -> list[Record]:
    text.seek(0)
    whole = text.read()
    try:
        data = json.loads(whole, strict=False, parse_constant=lambda _: None)
    except RecursionError:
        raise UsageError(f"{source} is JSON that is nested too deeply to be read") from None
    except ValueError as error:
        if str(error).startswith("Extra data"):  # a log whose first line happens to be JSON
            return []
        raise UsageError(f"{source} is JSON that is damaged or cut short: {error}") from None
    for each in JSONS:
        if each.recognises(data):
            try:
                # There and back, so that they are held to all that a result is.
                return storage.from_json(storage.to_json(each.read(data, source)), source)
            except _DAMAGE as error:
                cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
                raise UsageError(f"{source} is a damaged {each.name} ({cause})") from None
    if "format" not in data and "records" not in data:
        raise UnknownFormat(source, "is JSON in no format that is read")
    del data
    return storage.from_json(whole, source)


def _marked(text: IO[str]) -> list[Text]:
    text.seek(0)
    found: list[Text] = []
    while chunk := text.read(_CHUNK) + text.readline(_LONGEST_LINE):
        for each in TEXTS:
            if each not in found and any(re.search(mark, chunk) for mark in each.marks):
                found.append(each)
    return [each for each in TEXTS if each in found]


def _lines(text: IO[str], cut: set[int]) -> Iterator[str]:
    """Adds to `cut` the numbers of the lines that were too long."""
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, _LONGEST_LINE), ""), 1):
        if len(line) == _LONGEST_LINE and line[-1] != "\n":
            cut.add(number)
            while (rest := text.readline(_CHUNK)) and rest[-1] != "\n":
                pass
        # A page that a log was copied from keeps its columns with no-break spaces.
        yield uncoloured(line).replace("\xa0", " ")
