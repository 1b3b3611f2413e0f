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

# In the order of the page.
_SECTIONS = {
    "efficiency": efficiency.section,
    "speedup": speedup.section,
    "bandwidth": bandwidth.section,
    "latency": latency.section,
    "causes": causes.section,
    "links": links.section,
    "mig": mig.section,
    "topology": topology.section,
    "roofline": roofline.section,
    "prediction": prediction.section,
    "cost": cost.section,
    "tuning": tuning.section,
    "findings": findings.section,
    "trouble": trouble.section,
    "origins": origins.section,
    "reproduce": reproduce.section,
}
# In the order of the opening, each with the sections that answer it.
_QUESTIONS = {
    "How well it scales": ["efficiency"],
    "What costs most": ["causes"],
    "How fast the links are": ["bandwidth", "links"],
    "How fast a device is": ["roofline"],
    "What to expect": ["prediction"],
    "What is wrong": ["findings", "trouble"],
}
_ADVISERS = ["findings", "tuning", "causes"]  # a fault is mended before a setting is tuned


def sections_of(records: Sequence[Record]) -> dict[str, Section]:
    records = shortened(records)
    with matplotlib.rc_context(style.RC):
        return {name: made for name, make in _SECTIONS.items() if (made := make(records))}


def answers(sections: Mapping[str, Section]) -> dict[str, list[str]]:
    """The page's opening: the paragraphs that answer each question."""
    found = {
        question: [each for name in names if name in sections for each in sections[name].opening]
        for question, names in _QUESTIONS.items()
    }
    advice = [sections[name].advice for name in _ADVISERS if name in sections]
    found["What to change"] = list(filter(None, advice))
    return {question: said for question, said in found.items() if said}
