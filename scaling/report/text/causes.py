"""Efficiency lost by cause, as a sentence and a table."""

from collections.abc import Sequence
from dataclasses import dataclass

from scaling.analysis.efficiency import Curve
from scaling.analysis.losses import Loss, losses
from scaling.messages import counted
from scaling.report.console import cell


@dataclass(frozen=True)
class Cause:
    colour: str  # from Paul Tol's muted palette, so that none is taken for a fabric
    blamed: str
    remedy: str


MORE_COMPUTE = (
    "give each rank more compute for every byte that it sends: raise `train.batch_size` or "
    "`train.accumulation`, or set `train.compression`"
)
CAUSES = {
    "exposed_communication": Cause(
        "#332288", "communication that compute does not hide", MORE_COMPUTE
    ),
    "slowed_by_overlap": Cause(
        "#88CCEE", "compute slowed by the communication beside it", MORE_COMPUTE
    ),
    "waiting_for_slowest": Cause(
        "#CC6677", "waiting for the slowest rank", "find the slow rank with `scaling.links`"
    ),
    "input": Cause("#DDCC77", "waiting for input", "raise `loader.workers`, or use faster storage"),
    "compute": Cause(
        "#117733",
        "slower compute for each sample",
        "keep each rank's batch large, and check that ranks share no cores or power",
    ),
    "optimizer": Cause(
        "#AA4499",
        "the optimizer",
        "raise the global batch, or shard the optimizer with `strategy=fsdp`",
    ),
    "remainder": Cause(
        "#BBBBBB", "time that no measurement explains", "record a trace with the setting `profile`"
    ),
}
_OF_A_TRACE = {"idle": "time in which the GPU has no work", "copies": "copying memory"}
_NOTICEABLE = 0.02


def spoken(part: str) -> str:
    return part.replace("_", " ")


def blamed(part: str) -> str:
    return CAUSES[part].blamed if part in CAUSES else _OF_A_TRACE.get(part, spoken(part))


def explained(curves: Sequence[Curve]) -> list[tuple[Curve, list[Loss]]]:
    return [(curve, found) for curve in curves if (found := losses(curve))]


def sentence(curve: Curve, loss: Loss) -> str:
    where = f"At {counted(loss.scale.ranks, 'rank')} on {curve.fabric or 'an unknown fabric'}"
    if loss.total < _NOTICEABLE:
        return f"{where}, less than {_NOTICEABLE} of efficiency is lost."
    main = loss.main_cause
    crowded = ", with more ranks than cores" * loss.scale.oversubscribed
    return (
        f"{where}{crowded}, {loss.total:.2f} of efficiency is lost, and the main cause is "
        f"{blamed(main)} ({loss.by_cause[main]:.2f})."
    )


def rows(curve: Curve, found: Sequence[Loss]) -> list[list[str]]:
    return [
        [curve.fabric or "unknown", curve.origin, str(loss.scale.ranks), f"{loss.total:z.2f}"]
        + [cell(loss.by_cause.get(name), "z.2f") for name in CAUSES]
        for loss in found
    ]
