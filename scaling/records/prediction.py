"""What a predicted record adds. docs/predict.md describes each field."""

from scaling.records.base import Fields


class Prediction(Fields):
    rests_on: list[str]
    assumed: list[str]
    from_ranks: list[int] | None = None  # of the runs that it was fitted to, which cannot check it
    samples_per_s_range: tuple[float, float] | None = None
