"""A report's sections. Each module has one function, from the records to a Section or None."""

from collections.abc import Mapping, Sequence

import matplotlib

from scaling.records.base import Record
from scaling.report.figures import style
from scaling.report.sections import (
    bandwidth,
    causes,
    cost,
    efficiency,
    findings,
    latency,
    links,
    mig,
    origins,
    prediction,
    reproduce,
    roofline,
    speedup,
    topology,
    trouble,
    tuning,
)
from scaling.report.sections.base import Section
from scaling.report.sources import shortened

_CHANGE = "What to change"

# In the order of the page, each with the question that its opening answers.
_SECTIONS = {
    efficiency: "How well it scales",
    speedup: "How well it scales",
    bandwidth: "How fast the links are",
    latency: "How fast the links are",
    causes: "What costs most",
    links: "How fast the links are",
    mig: "How fast a device is",
    topology: "What it ran on",
    roofline: "How fast a device is",
    prediction: "What to expect",
    cost: "What it costs",
    tuning: _CHANGE,
    findings: "What is wrong",
    trouble: "What is missing",
    origins: "What it ran on",
    reproduce: "What it ran on",
}
_NAMED = {module.__name__.rpartition(".")[2]: module for module in _SECTIONS}


def sections_of(records: Sequence[Record]) -> dict[str, Section]:
    records = shortened(records)
    with matplotlib.rc_context(style.RC):
        found = {name: module.section(records) for name, module in _NAMED.items()}
    return {name: section for name, section in found.items() if section}


def answers(sections: Mapping[str, Section]) -> dict[str, list[str]]:
    """The page's opening: the paragraphs that answer each question."""
    said = [
        (_SECTIONS[_NAMED[name]], each.opening) for name, each in sections.items() if each.opening
    ]
    # Backwards, since a fault is to be mended before a setting is tuned.
    advice = [(_CHANGE, section.advice) for section in reversed(list(sections.values()))]
    found: dict[str, list[str]] = {}
    for question, text in sorted(said + advice, key=lambda each: each[0] == _CHANGE):
        for line in text.splitlines():
            found.setdefault(question, []).append(line)
    return found
