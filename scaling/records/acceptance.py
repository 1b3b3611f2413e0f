"""The verdict on a cluster. docs/acceptance.md describes each field."""

from datetime import datetime
from typing import Literal

from scaling.records.base import Fields, Record
from scaling.records.findings import Finding

Verdict = Literal["pass", "fail", "incomplete"]


class Paid(Fields):
    nodes: int
    gpus: int  # of each node, as are the NICs
    nics: int
    soak_s: float


class Check(Fields):
    name: str
    outcome: Verdict | Literal["not applicable"]
    details: list[str]


class Acceptance(Record):
    kind: Literal["acceptance"] = "acceptance"
    verdict: Verdict
    paid: Paid
    checks: list[Check]
    findings: list[Finding] = []  # those that decided no check
    study: str | None = None
    command: list[str] | None = None
    ended: datetime | None = None
