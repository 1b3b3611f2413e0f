"""The `tuning` record. docs/tune.md describes each field."""

from typing import Literal

from scaling.records.base import Record


class Tuning(Record):
    kind: Literal["tuning"] = "tuning"
