"""scaling show"""

import click

from scaling.cli.options import json_option, paths_argument
from scaling.readers import paths
from scaling.records.storage import to_json
from scaling.report import spreadsheet, tables


@click.command()
@paths_argument
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print a row for each point or training run.")
def command(given: tuple[str, ...], as_json: bool, as_csv: bool) -> None:
    """Print results as tables.

    A PATH is a result, another tool's output (nccl-tests, NCCL's log, nvidia-smi, ibstat, a
    profiler trace, a CSV of throughput), a folder of them, or - for standard input.
    """
    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    records = paths.read(given)
    if as_json:
        print(to_json(records))
    elif as_csv:
        print(spreadsheet.runs_csv(records), end="")
    else:
        tables.print_records(records)
