"""scaling bundle"""

import re
from pathlib import Path

import click

from scaling.bundle import copy_job_files, install_packages
from scaling.messages import say


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--python",
    metavar="3.N",
    help="Add the testbed and all it needs but torch, for an image with this Python.",
)
@click.option(
    "--machine",
    type=click.Choice(["x86_64", "aarch64"]),
    default="x86_64",
    show_default=True,
    help="The nodes' processor.",
)
def command(folder: Path, python: str | None, machine: str) -> None:
    """Write the Slurm, Kubernetes and monitoring files into FOLDER.

    With --python, FOLDER then runs in a stock PyTorch image, with no build and no internet.
    """
    if python and not (re.fullmatch(r"3\.\d+", python) and int(python[2:]) >= 11):
        raise click.BadParameter("it should be 3.11 or later, as in 3.12", param_hint="--python")
    copy_job_files(folder)
    if python:
        install_packages(folder / "packages" / python, python, machine)
    say(f"Wrote {folder}")
