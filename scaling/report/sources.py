"""Imported files, named as briefly as tells them apart."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from scaling.records.base import Importable, Record


def shortened(records: Sequence[Record]) -> list[Record]:
    """before/nccl.log and after/nccl.log keep a folder each, and a name that is alone none."""
    paths = {each.source for each in records if isinstance(each, Importable) and each.source}
    endings = {path: _endings(path) for path in paths}
    counts = Counter(ending for own in endings.values() for ending in own)
    short = {path: next((e for e in endings[path] if counts[e] == 1), path) for path in paths}
    return [
        each.model_copy(update={"source": short[each.source]})
        if isinstance(each, Importable) and each.source
        else each
        for each in records
    ]


def _endings(path: str) -> list[str]:
    parts = PurePath(path).parts
    return [str(PurePath(*parts[-count:])) for count in range(1, len(parts) + 1)]
