"""Throughput at any scale, from throughput at a few."""

import math
from collections.abc import Iterable, Sequence

from scaling.analysis.efficiency import efficiency_curves
from scaling.records.base import Record
from scaling.records.prediction import Prediction
from scaling.records.runs import Train


def predict(
    records: Iterable[Record], ranks: Sequence[int], ranks_per_node: int | None = None
) -> list[Train]:
    found = []
    for curve in efficiency_curves(each for each in records if each.origin != "predicted"):
        last = curve.scales[-1]
        for count in ranks:
            found.append(
                Train(
                    origin="predicted",
                    workload=curve.workload,
                    world_size=count,
                    nodes=math.ceil(count / ranks_per_node) if ranks_per_node else None,
                    fabric=curve.fabric,
                    samples_per_s=last.samples_per_s * count / last.ranks,
                    prediction=Prediction(
                        rests_on=[f"throughput at {last.ranks} ranks"],
                        assumed=["constant efficiency"],
                    ),
                )
            )
    return found
