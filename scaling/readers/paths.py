"""The paths that reading commands take: a file, a folder, or - for standard input."""

import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from scaling.errors import UsageError
from scaling.messages import say
from scaling.readers import formats
from scaling.records import storage
from scaling.records.base import Record

_STUDY = "plan.json"


def read(paths: Iterable[str | Path]) -> list[Record]:
    """A file or a run that is given twice, or a run that was copied, counts once."""
    seen: set[Path] = set()
    records = [record for path in paths for record in _read(path, seen)]
    unique = {
        (getattr(each, "id", None) or index, getattr(each, "started", None)): each
        for index, each in enumerate(records)
    }
    return list(unique.values())


def _read(given: str | Path, seen: set[Path]) -> list[Record]:
    if given == "-":
        return _stream(sys.stdin.buffer, "standard input")
    path = Path(given)
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if not path.is_dir():
        return _file(path, seen)
    records, readable = [], False
    for file in _files_in(path):
        try:
            records += _file(file, seen)
            readable = True
        except formats.UnknownFormat as error:
            say(f"skipped: {error.brief}")
        except (UsageError, OSError) as error:
            say(f"skipped: {error}")
    if not readable:
        raise formats.UnknownFormat(str(path), "holds no results, and no other file that is read")
    return records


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


def _file(path: Path, seen: set[Path]) -> list[Record]:
    if path.resolve() in seen:
        return []
    seen.add(path.resolve())
    if path.name == storage.RESULT:
        return storage.load(path)
    with path.open("rb") as file:
        return formats.read(file, str(path)) if file.seekable() else _stream(file, str(path))


def _stream(stream: IO[bytes], source: str) -> list[Record]:
    with tempfile.TemporaryFile() as kept:
        shutil.copyfileobj(stream, kept)
        kept.seek(0)
        return formats.read(kept, source)
