"""scaling tune"""

import sys

import click

from scaling.cli.starting import WithSettings, again, stoppable
from scaling.messages import say
from scaling.readers import paths
from scaling.report import wandb
from scaling.report.text.tuning import print_tuning
from scaling.report.writer import write_report
from scaling.study.tune.planning import plan_tunings
from scaling.study.tune.tuner import tune


@click.command(cls=WithSettings)
@click.argument("overrides", nargs=-1)
def command(overrides: tuple[str, ...]) -> None:
    """Search for the fastest training settings.

    OVERRIDES describe the training as it is now, as in model=gpt-small study.ranks=[8]. Bucket
    size, batch and accumulation, and NCCL's algorithm and protocol are varied; the global batch
    stays. tune.seconds is the time budget. Give the same out again to go on.
    """
    plan, subjects = plan_tunings(overrides)
    for skip in plan.skips():
        say(f"skipped {skip}")
    wandb.require(plan.settings.wandb)
    say(f"Tuning for up to {plan.settings.tune.seconds:g} s, into {plan.out}")
    with stoppable("tuning", plan.out):
        tunings = tune(plan, subjects)
    for tuning in tunings:
        print_tuning(tuning)
    records = paths.read([plan.out])
    figures = write_report(records, plan.out, plan.skips())
    say(f"Report: {plan.out / 'report.html'}")
    wandb.try_upload(records, plan.settings.wandb, plan.out, figures)
    if any(tuning.status != "ok" for tuning in tunings):
        say(
            f"To try a run again, delete its folder under {plan.out / 'runs'} and {again(plan.out)}"
        )
        sys.exit(1)
