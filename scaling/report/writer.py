"""Writes a report's files."""

import base64
import io
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from scaling import __version__
from scaling.analysis.efficiency import efficiency_curves
from scaling.files import replace_text
from scaling.messages import counted
from scaling.records.base import Record
from scaling.records.runs import Run
from scaling.report import markdown, spreadsheet
from scaling.report.console import Table, plain
from scaling.report.figures import style
from scaling.report.pages import render
from scaling.report.sections import answers, sections_of
from scaling.report.sections.base import Section
from scaling.report.wording import listed

# Files that are there even with nothing to draw, and what they say then.
_ALWAYS = {
    "efficiency": "No training at two rank counts: run `scaling study experiment=weak`.",
    "bandwidth": "No collective on two or more ranks: run `scaling.allreduce`.",
}


def write_report(records: Sequence[Record], out: Path, skipped: Sequence[str] = ()) -> list[Path]:
    """Returns the PNG files that have something in them."""
    sections = sections_of(records)
    if skipped:
        table = Table("Runs that this study could not make", ["why"], [[each] for each in skipped])
        sections["skipped"] = Section("Skipped", tables=[table])
    figures = {
        name: each for section in sections.values() for name, each in section.figures.items()
    }
    out.mkdir(parents=True, exist_ok=True)
    _remove_earlier_figures(out)
    replace_text(out / "efficiency.csv", spreadsheet.efficiency_csv(efficiency_curves(records)))
    with matplotlib.rc_context(style.RC):
        images = {name: _save(figure, out, name) for name, figure in figures.items()}
        for name in _ALWAYS.keys() - figures.keys():
            _save(style.empty(_ALWAYS[name]), out, name)

    about, opening = _about(records), answers(sections)
    sections = {name: section for name, section in sections.items() if section.has_body}
    replace_text(out / "report.md", markdown.summary(about, opening, list(sections.values())))
    page = render("page.html", about=about, opening=opening, sections=sections, images=images)
    replace_text(out / "report.html", page)
    return [out / f"{name}.png" for name in figures]


def _about(records: Sequence[Record]) -> str:
    runs = [each for each in records if isinstance(each, Run)]
    origins = Counter(run.origin for run in runs)
    predicted = origins.pop("predicted", 0)
    counts = [counted(count, f"{origin} run") for origin, count in origins.items()]
    counts += [counted(predicted, "prediction")] * bool(predicted)
    days = sorted(f"{run.started:%Y-%m-%d}" for run in runs if run.started)
    when = f", {' to '.join(dict.fromkeys([days[0], days[-1]]))}" if days else ""
    what = listed(counts) or counted(len(records), "record")
    return f"From {what}{when}. Written by scaling-testbed {__version__}."


def _remove_earlier_figures(out: Path) -> None:
    """One that is not drawn again would pass for this report's, and may name a host."""
    if (out / "report.html").is_file():
        for name in re.findall(rb'<img id="figure-([\w-]+)"', (out / "report.html").read_bytes()):
            for suffix in ("png", "svg"):
                (out / f"{name.decode()}.{suffix}").unlink(missing_ok=True)


def _save(figure: Figure, out: Path, name: str) -> str:
    """Returns the SVG in base 64. Inside an img element, a browser runs nothing of it."""
    drawn = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG has it
        # Laid out once, and not again for each file.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(out / f"{name}.png", pil_kwargs={"compress_level": 3})
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    svg = plain(drawn.getvalue())  # XML allows no control character
    replace_text(out / f"{name}.svg", svg)
    return base64.b64encode(svg.encode()).decode()
