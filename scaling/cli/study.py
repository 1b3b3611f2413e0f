"""scaling study"""

import shlex
import signal
import sys

import click

from scaling.cli.acceptance import conclude, refuse
from scaling.config.compose import settings_help
from scaling.messages import counted, say
from scaling.readers import paths
from scaling.report import tables, wandb
from scaling.report.console import print_table
from scaling.report.writer import write_report
from scaling.study import acceptance
from scaling.study.plan import Plan, make_plan
from scaling.study.predicted import write_predicted
from scaling.study.progress import describe
from scaling.study.runner import finished, folder_of, run_study


class _WithSettings(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(f"\n{settings_help()}\n")


@click.command(cls=_WithSettings)
@click.argument("overrides", nargs=-1)
@click.option("--dry-run", is_flag=True, help="List the plan, and run nothing.")
def command(overrides: tuple[str, ...], dry_run: bool) -> None:
    """Run an experiment and write its report.

    OVERRIDES are settings, as in experiment=weak study.ranks=[1,2,4]. One with several values,
    as in precision=fp32,bf16, is an axis. Give the same out again to finish a study.
    """
    paid = None
    if acceptance.is_asked(overrides):
        paid, settings = acceptance.paid_for(overrides)
        if not dry_run and (reason := acceptance.shortfall(paid, overrides)):
            sys.exit(refuse(paid, reason, settings.out, overrides))
    plan = acceptance.plan_for(paid, overrides) if paid else make_plan(overrides)
    for skip in plan.skips():
        say(f"skipped {skip}")
    if dry_run:
        _print_plan(plan)
        return
    wandb.require(plan.settings.wandb)
    say(f"{'An acceptance' if paid else counted(len(plan.runs), 'run')} into {plan.out}")
    for name in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(name) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(name, signal.default_int_handler)
    again = f"run the same command with {shlex.quote(f'out={plan.out}')}"
    try:
        verdict, results = acceptance.accept(paid, plan) if paid else (None, run_study(plan))
    except KeyboardInterrupt:
        say(f"Stopped. To finish the study, {again}")
        sys.exit(130)

    records = paths.read([plan.out / "runs"])
    predicted = write_predicted(plan)
    figures = write_report([*records, *predicted], plan.out, plan.skips())
    if not verdict:
        tables.print_summary([*records, *predicted])
    say(f"Report: {plan.out / 'report.html'}")
    for warning in dict.fromkeys(warning for run in results for warning in run.warnings):
        say(f"warning: {warning}")
    wandb.try_upload(records, plan.settings.wandb, plan.out, figures)
    if verdict:
        sys.exit(conclude(verdict, results, plan.out, overrides))
    if failed := [run for run in results if run.status != "ok"]:
        say(
            f"{counted(len(failed), 'run')} of {len(results)} failed. To try one again, delete "
            f"its folder under {plan.out / 'runs'} and {again}"
        )
        sys.exit(1)


def _print_plan(plan: Plan) -> None:
    rows = []
    for run in plan.runs:
        result = finished(folder_of(plan, run))
        state = result.status if result else "to do"
        rows.append([run.id, describe(run), state, " ".join(run.overrides)])
    print_table(["id", "run", "state", "overrides"], rows, left=4)
