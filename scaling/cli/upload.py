"""scaling upload"""

import sys
import tempfile
from pathlib import Path

import click

from scaling.cli.options import paths_argument
from scaling.config.compose import load_settings
from scaling.readers import paths
from scaling.report import wandb
from scaling.report.writer import write_report


@click.command()
@paths_argument
@click.option("--project", help="The W&B project; by default the setting wandb.project's.")
@click.option("--entity", help="The W&B team or user.")
@click.option("--offline", is_flag=True, help="Write to ./wandb for a later `wandb sync`.")
def command(given: tuple[str, ...], project: str | None, entity: str | None, offline: bool) -> None:
    """Log finished results to Weights & Biases."""
    chosen = {"mode": "offline" if offline else "online", "project": project, "entity": entity}
    settings = load_settings([]).wandb.model_copy(
        update={key: value for key, value in chosen.items() if value}
    )
    wandb.require(settings)
    records = paths.read(given)
    with tempfile.TemporaryDirectory() as scratch:
        figures = write_report(records, Path(scratch))
        if not wandb.try_upload(records, settings, Path.cwd(), figures):
            sys.exit(1)
