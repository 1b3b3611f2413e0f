"""scaling report"""

import json
from pathlib import Path

import click

from scaling.analysis.efficiency import efficiency_curves
from scaling.cli.options import json_option, paths_argument
from scaling.messages import say
from scaling.readers import paths
from scaling.report import spreadsheet, tables
from scaling.report.anonymous import anonymised
from scaling.report.writer import write_report


@click.command()
@paths_argument
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="report",
    show_default=True,
    help="The folder to write to.",
)
@click.option(
    "--anonymise", is_flag=True, help="Replace host names, addresses, UUIDs and paths, for sharing."
)
@json_option
def command(given: tuple[str, ...], out: Path, anonymise: bool, as_json: bool) -> None:
    """Write report.html, its summary report.md, the figures and efficiency.csv."""
    records, pseudonyms = paths.read(given), None
    if anonymise:
        records, pseudonyms = anonymised(records)
    write_report(records, out)
    if as_json:
        rows = spreadsheet.efficiency_rows(efficiency_curves(records))
        said = {"report": str(out / "report.html"), "efficiency": rows, "pseudonyms": pseudonyms}
        print(json.dumps(said, indent=1))
    else:
        tables.print_summary(records)
    say(f"Report: {out / 'report.html'}")
    if anonymise:
        say("Read it before you send it. With --json, this command prints who is who.")
