"""A workload's line, taken apart and written again as a run with other settings would write it."""

import re
from collections.abc import Mapping

from scaling.config.settings import Settings, Training

_SETTING = re.compile(r"[\w.]+=\S*")
_ORDER = [
    key
    for section in Settings.model_fields
    for key in (
        [f"train.{name}" for name in Training.model_fields] if section == "train" else [section]
    )
]


def device_in(workload: str) -> str | None:
    _, found, device = workload.rpartition(", on ")
    return device if found and device != "an unknown device" else None


def is_emulated(device: str | None) -> bool:
    return (device or "").startswith("emulated ")


def link_settings(workload: str) -> dict[str, str]:
    """Those that a collective's run and a training run over the same links both name."""
    pairs = [part.split("=", 1) for part in workload.split(", ") if _SETTING.fullmatch(part)]
    return {
        key: value
        for key, value in pairs
        if key.startswith(("nccl.", "emulate.")) and key != "emulate.mfu"
    }


def with_settings(workload: str, settings: Mapping[str, object]) -> str:
    """A setting whose value is None is taken out."""
    parts = workload.split(", ")
    where = [parts.pop()] if parts[-1].startswith("on ") else []
    words = [parts[0], *(part for part in parts[1:] if not _SETTING.fullmatch(part))]
    named = dict(part.split("=", 1) for part in parts[1:] if _SETTING.fullmatch(part))
    merged = {key: value for key, value in {**named, **settings}.items() if value is not None}
    pairs = [f"{key}={merged[key]}" for key in sorted(merged, key=_place)]
    return ", ".join([*words, *pairs, *where])


def with_word(workload: str, old: str | None, new: str) -> str:
    """With another precision or strategy. A user's script names none, so there it is added."""
    first, comma, rest = workload.partition(", ")
    words = [word for word in first.split(" ") if word != old]
    words.insert(first.split(" ").index(old) if old in first.split(" ") else len(words), new)
    return " ".join(words) + comma + rest


def with_batch(workload: str, batch: int) -> str:
    return re.sub(r", batch \d+ a rank", f", batch {batch} a rank", workload)


def with_device(workload: str, device: str) -> str:
    return f"{workload.rpartition(', on ')[0] or workload}, on {device}"


def _place(key: str) -> int:
    places = (_ORDER.index(each) for each in (key, key.partition(".")[0]) if each in _ORDER)
    return next(places, len(_ORDER))
