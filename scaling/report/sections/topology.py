"""The machines. Nodes that are built alike are drawn once."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from scaling.analysis.diagnosis.evidence import Evidence
from scaling.analysis.grouping import grouped
from scaling.records.base import Record
from scaling.records.machine import Nic, Topology
from scaling.records.units import format_rate
from scaling.report.console import UNKNOWN, Table
from scaling.report.figures import style
from scaling.report.figures.node import trees
from scaling.report.sections.base import Section
from scaling.report.wording import listed

_MOST_DRAWN = 3
_GUIDE = (
    "Orange lines are PCIe, and green ones NVLink: NV12 is twelve links. Traffic is quickest over "
    "NVLink, then under one PCIe switch, and slowest between CPU sockets. Only what the distances "
    "between devices show is drawn."
)


def section(records: Sequence[Record]) -> Section | None:
    designs = grouped((node for node in Evidence(records).topologies if node.gpus), _design)
    if not designs:
        return None
    designs.sort(key=lambda same: (same[0].origin != "measured", -_size(same[0]), -len(same)))
    rows = [
        [
            _name(same),
            same[0].origin,
            _counts(gpu.name or "" for gpu in same[0].gpus),
            _counts(link.label or UNKNOWN for link in same[0].links) or UNKNOWN,
            _counts(map(_kind, same[0].nics)) or UNKNOWN,
        ]
        for same in designs
    ]
    headers = ["nodes", "origin", "GPUs", "GPU pairs, by path", "NICs"]
    tables = [Table("Each kind of node", headers, rows, left=len(headers)).without_empty_columns()]
    wired = [(_name(same), same[0]) for same in designs if _size(same[0]) > 1]
    if not wired:
        return Section(
            "Topology",
            tables=tables,
            guide="No path between two devices is known, so none is drawn.",
        )
    figure = trees(wired[:_MOST_DRAWN])
    style.say_left_out(figure, len(wired), "the largest")
    return Section("Topology", figures={"topology": figure}, tables=tables, guide=_GUIDE)


def _design(node: Topology) -> Hashable:
    return (
        node.origin,
        tuple((gpu.name, gpu.numa_node) for gpu in node.gpus),
        tuple((link.a, link.b, link.label) for link in node.links),
        tuple((_kind(nic), *nic.gpu_distances) for nic in node.nics),
    )


def _size(node: Topology) -> int:
    """The devices whose place is known."""
    nics = sum(any(nic.gpu_distances) for nic in node.nics)
    return len(node.gpus) + nics if node.links or nics else 0


def _name(same: list[Topology]) -> str:
    names = [node.host or node.source or "an unknown host" for node in same]
    return f"{len(same)} alike: " * (len(same) > 1) + listed(list(dict.fromkeys(names)), 2)


def _kind(nic: Nic) -> str:
    port = nic.ports[0] if nic.ports else None
    rate = port and port.rate_gbps and format_rate(port.rate_gbps * 1e9)
    return " ".join(str(each) for each in (rate, port and port.link_layer) if each)


def _counts(names: Iterable[str]) -> str:
    return ", ".join(
        f"{count} x {name}" if name else str(count) for name, count in Counter(names).items()
    )
