"""A report's sections. Each module has one function, from the records to a Section or None."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import matplotlib

from scaling.records.base import Record
from scaling.report import style
from scaling.report.section import Section

_ORDER = ["roofline", "prediction", "cost", "tuning"]


def sections_of(records: Sequence[Record]) -> dict[str, Section]:
    modules = {name: f"{__name__}.{name}" for name in _ORDER if find_spec(f"{__name__}.{name}")}
    with matplotlib.rc_context(style.RC):
        found = {name: import_module(module).section(records) for name, module in modules.items()}
    return {name: section for name, section in found.items() if section}
