"""The `roofline` record. docs/roofline.md describes each field."""

from typing import Literal

from scaling.records.runs import Run


class Roofline(Run):
    kind: Literal["roofline"] = "roofline"
