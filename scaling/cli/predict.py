"""scaling predict"""

import json
from itertools import product
from typing import Any

import click

from scaling.analysis.prediction.answer import Answer
from scaling.analysis.prediction.errors import errors
from scaling.analysis.prediction.question import WhatIf
from scaling.cli.options import json_option
from scaling.cli.values import COUNT, GPU, SHARE, WHOLE, several
from scaling.errors import UsageError
from scaling.messages import say
from scaling.readers import paths
from scaling.report.console import plain
from scaling.report.text.what_if import print_predictions

_FABRICS = ["nvlink", "pcie", "infiniband"]
_MOST_REASONS = 5
_AS_MEASURED: list[Any] = [None]


@click.command()
@click.argument("given", nargs=-1, metavar="[PATH...]")
@several("--ranks", WHOLE, required=True, help="As in 64,256.")
@click.option("--ranks-per-node", type=WHOLE, help="By default as measured, or 8.")
@several("--gpu", GPU, help="From the catalogue: h100,l40s.")
@several("--fabric", click.Choice(_FABRICS), help=f"Among {', '.join(_FABRICS)}.")
@click.option("--network", type=click.Choice(["edr", "hdr", "ndr", "xdr"]), help="Between nodes.")
@click.option("--nics", type=WHOLE, help="That network's ports on a node.")
@click.option("--precision", type=click.Choice(["fp32", "tf32", "bf16", "fp16", "fp8"]))
@click.option("--mfu", type=SHARE, help="The share of its peak at which a GPU computes.")
@click.option("--batch-size", type=WHOLE, help="Samples in a pass on a rank.")
@click.option("--accumulation", type=WHOLE, help="Passes in a step.")
@click.option("--compression", type=click.Choice(["fp16", "bf16"]), help="Of gradients.")
@click.option("--strategy", type=click.Choice(["ddp", "zero1", "fsdp", "hsdp"]))
@click.option("--checkpointing", is_flag=True, help="Recompute each block.")
@click.option("--parameters", type=COUNT, help="A model by its size alone, as in 7B.")
@click.option("--trainable", type=COUNT, help="How many of those are not frozen, as in 20M.")
@click.option("--context", type=WHOLE, help="Its tokens in a sample; 2048.")
@json_option
def command(
    given: tuple[str, ...],
    ranks: list[int],
    ranks_per_node: int | None,
    gpu: list[str],
    fabric: list[str],
    as_json: bool,
    **flags: Any,
) -> None:
    """Predict collectives and training at other scales, or on other hardware.

    A PATH is anything that `show` reads. Flags from --gpu on ask what-if about training.

    \b
      scaling predict results/study --ranks 64,256
      scaling predict results/one-gpu --ranks 2,4,8 --fabric nvlink,pcie
      scaling predict --parameters 7B --trainable 20M --gpu l40s,h100 --ranks 1,8
    """
    _check(given, WhatIf(**flags))
    answer = Answer(paths.read(given), sorted(ranks), ranks_per_node)
    for key, name in product(gpu or _AS_MEASURED, fabric or _AS_MEASURED):
        answer.add(WhatIf(gpu=key, fabric=name, **flags))
    reasons, more = answer.left_out[:_MOST_REASONS], len(answer.left_out) - _MOST_REASONS
    reasons += [f"and {more} more"] * (more > 0)
    if not answer.records:
        raise UsageError(plain("\n".join(reasons)) or _NOTHING)
    for reason in reasons:
        say(plain(f"left out: {reason}"))
    real = [each for each in answer.given if each.origin != "predicted"]
    found = errors([*real, *answer.records])
    if as_json:
        for warning in dict.fromkeys(each for run in answer.records for each in run.warnings):
            say(plain(f"warning: {warning}"))
        records = [each.model_dump(mode="json") for each in answer.records]
        checked = [each.as_json() for each in found]
        print(json.dumps({"records": records, "errors": checked}, indent=1))
    else:
        print_predictions(answer.records, found)


_NOTHING = (
    "there is nothing to predict from: add a run of `scaling.allreduce` or `scaling.train` that "
    "ended well, and ask for two ranks or more"
)


def _check(given: tuple[str, ...], asked: WhatIf) -> None:
    if not asked.parameters:
        if not given:
            raise UsageError("give a PATH to predict from, or a model's --parameters and a --gpu")
        if asked.trainable or asked.context:
            raise UsageError("--trainable and --context describe a model given by --parameters")
    elif (asked.trainable or 0) > asked.parameters:
        raise UsageError("--trainable is a part of --parameters, and cannot be more")
