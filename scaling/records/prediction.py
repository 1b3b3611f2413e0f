"""What a predicted record adds. docs/predict.md describes each field."""

from scaling.records.base import Fields


class Prediction(Fields):
    rests_on: list[str]
    assumed: list[str]
