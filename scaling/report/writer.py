"""Writes a report's files."""

import base64
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from scaling import __version__
from scaling.analysis.efficiency import efficiency_curves
from scaling.analysis.sweep import sweeps
from scaling.files import replace_text
from scaling.records.base import Record
from scaling.records.links import Links
from scaling.records.runs import Run
from scaling.report import (
    causes_figure,
    figures,
    heat_map,
    links_text,
    spreadsheet,
    style,
    tables,
)
from scaling.report.pages import render
from scaling.report.sections import sections_of


def write_report(records: Sequence[Record], out: Path, skipped: Sequence[str] = ()) -> list[Path]:
    """Returns the figures that have something in them."""
    out.mkdir(parents=True, exist_ok=True)
    curves, found = efficiency_curves(records), sweeps(records)
    replace_text(out / "efficiency.csv", spreadsheet.efficiency_csv(curves))
    paired = [record for record in records if isinstance(record, Links) and record.pairs]
    drawn, sections = {}, sections_of(records).values()
    with matplotlib.rc_context(style.RC):
        for name, figure in {
            **({"links": heat_map.links(paired)} if paired else {}),
            "efficiency": figures.efficiency(curves),
            "throughput": figures.throughput(curves),
            "causes": causes_figure.figure(curves),
            "bandwidth": figures.bandwidth(found),
            **{name: each for section in sections for name, each in section.figures.items()},
        }.items():
            if figure.axes or name in ("efficiency", "bandwidth"):  # those two are always there
                figure.savefig(out / f"{name}.png")
            if figure.axes:
                drawn[name] = out / f"{name}.png"

    runs = [record for record in records if isinstance(record, Run)]
    page = render(
        "page.html",
        version=__version__,
        runs=runs,
        sections=sections,
        curves=curves,
        images={name: base64.b64encode(path.read_bytes()).decode() for name, path in drawn.items()},
        efficiency=tables.efficiency_tables(curves),
        causes=tables.cause_tables(curves),
        stragglers=tables.straggler_tables(records),
        bandwidth=tables.bandwidth_tables(found),
        links=[(run, links_text.verdict_of(run)) for run in paired],
        mig=tables.mig_tables(records),
        trouble=tables.trouble_tables(records),
        warnings=list(
            dict.fromkeys(
                tables.titled(each, run.source or "") for run in runs for each in run.warnings
            )
        ),
        skipped=skipped,
    )
    replace_text(out / "report.html", page)
    return list(drawn.values())
