"""scaling doctor"""

import shlex
import shutil
import sys

import click

from scaling.analysis.diagnosis import diagnose
from scaling.analysis.diagnosis.evidence import found, named
from scaling.cli.options import json_option
from scaling.hardware.discovery import discover
from scaling.readers import paths
from scaling.records.findings import Finding
from scaling.records.machine import Topology
from scaling.report.text.findings import print_diagnosis


@click.command()
@click.argument("given", nargs=-1, metavar="[PATH]...")
@json_option
def command(given: tuple[str, ...], as_json: bool) -> None:
    """Say what is wrong, with the evidence and a fix.

    A PATH is anything that `scaling show` reads. With none, this machine is examined. The exit
    status is 1 if there is an error among the findings.
    """
    here = None if given else discover()
    diagnosis = diagnose([here] if here else paths.read(given))
    if here and not here.gpus:
        diagnosis.findings.insert(0, _no_gpu(here))
    if as_json:
        print(diagnosis.model_dump_json(indent=1))
    else:
        print_diagnosis(diagnosis)
    sys.exit(int(any(each.severity == "error" for each in diagnosis.findings)))


def _no_gpu(here: Topology) -> Finding:
    driver = here.driver_version
    evidence = [f"driver {driver} lists no GPU" if driver else "NVIDIA's driver does not answer"]
    message = "this machine shows no NVIDIA GPU"
    fix = "Run this on a GPU node, or give it files from one, such as an nccl-tests log."
    if shutil.which("srun"):
        message += ", and looks like a Slurm login node"
        python = shlex.quote(sys.executable)
        fix = f"srun --nodes=1 --exclusive --gpus-per-node=8 {python} -m scaling doctor"
        evidence.append("srun is on PATH; in the line below, put the GPUs that your nodes have")
    return found("no-gpu", "info", message, evidence, fix, named(here))
