"""The paths that reading commands take: a file, a folder, or - for standard input."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from scaling.errors import UsageError
from scaling.messages import say
from scaling.readers import formats
from scaling.records import limits, storage
from scaling.records.base import Record

_STUDY = "plan.json"


def read(paths: Iterable[str | Path]) -> list[Record]:
    return list(stream(paths))


def stream(paths: Iterable[str | Path]) -> Iterator[Record]:
    """A file or a run that is given twice, or a run that was copied, counts once."""
    files: set[Path] = set()
    runs = set()
    for record in (each for path in paths for each in _read(path, files)):
        if name := getattr(record, "id", None):
            run = str(name), str(getattr(record, "started", None))
            if run in runs:
                continue
            runs.add(run)
        yield record


def _read(given: str | Path, seen: set[Path]) -> Iterator[Record]:
    if given == "-":
        return _piped(sys.stdin.buffer, "standard input")
    path = Path(given)
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    return _folder(path, seen) if path.is_dir() else _file(path, seen)


def _folder(path: Path, seen: set[Path]) -> Iterator[Record]:
    readable = False
    for file in _files_in(path):
        try:
            yield from _file(file, seen)
            readable = True
        except formats.UnknownFormat as error:
            say(f"skipped: {error.brief}")
        except (UsageError, OSError) as error:
            say(f"skipped: {error}")
    if not readable:
        raise formats.UnknownFormat(str(path), "holds no results, and no other file that is read")


def _files_in(folder: Path) -> Iterator[Path]:
    """In a run's or a study's own folder, the logs and reports only repeat the results."""
    if (folder / storage.RESULT).exists() or (
        (folder / _STUDY).exists() and (folder / "runs").is_dir()
    ):
        yield from sorted(folder.rglob(storage.RESULT))
        return
    for each in sorted(folder.iterdir()):
        if each.name.startswith("."):
            continue
        if each.is_dir() and not each.is_symlink():
            yield from _files_in(each)
        elif each.is_file():
            yield each


def _file(path: Path, seen: set[Path]) -> Iterator[Record]:
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    if path.name == storage.RESULT:
        yield from storage.load(path)
        return
    with path.open("rb") as file:
        yield from (formats.read if file.seekable() else _piped)(file, str(path))


def _piped(file: IO[bytes], source: str) -> Iterator[Record]:
    with tempfile.TemporaryFile() as kept:
        kept.writelines(limits.TEXT.chunks(file, source))
        kept.seek(0)
        yield from formats.read(kept, source)
