"""What `doctor` and `acceptance` conclude."""

from typing import Literal

from scaling.records.base import Fields

Severity = Literal["error", "warning", "info"]


class Finding(Fields):
    id: str
    severity: Severity
    message: str
    evidence: list[str]
    fix: str
    sources: list[str] = []  # the files, runs or hosts that show it


class Unchecked(Fields):
    id: str
    needs: str


class Diagnosis(Fields):
    findings: list[Finding]
    checked: list[str]
    unchecked: list[Unchecked]
