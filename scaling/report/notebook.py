"""Results, tables and figures for a notebook. These names are in scaling.__all__."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from scaling.analysis.diagnosis import diagnose
from scaling.analysis.efficiency import efficiency_curves
from scaling.readers.paths import read
from scaling.records.base import Record
from scaling.report import spreadsheet
from scaling.report.sections import sections_of


def load(*paths: str | Path) -> list[Record]:
    """The records in results, folders of them, or other tools' output, as `scaling show` reads."""
    return read(paths)


def tables(records: Sequence[Record]) -> dict[str, list[spreadsheet.Row]]:
    """The tables "efficiency", "points" and "findings", as rows that pandas.DataFrame takes."""
    return {
        "efficiency": spreadsheet.efficiency_rows(efficiency_curves(records)),
        "points": spreadsheet.point_rows(records),
        "findings": [each.model_dump() for each in diagnose(records).findings],
    }


def figures(records: Sequence[Record]) -> dict[str, Figure]:
    """The report's matplotlib figures, by the names of their files. One with no data is absent."""
    sections = sections_of(records).values()
    return {name: figure for section in sections for name, figure in section.figures.items()}
