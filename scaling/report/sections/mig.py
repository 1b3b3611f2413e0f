"""Training on slices of a GPU."""

from collections.abc import Sequence

from scaling.records.base import Record
from scaling.report.sections.base import Section
from scaling.report.tables import mig_tables


def section(records: Sequence[Record]) -> Section | None:
    guide = "The same training ran on each device by itself, and then on all of them at once."
    tables = mig_tables(records)
    return Section("MIG", tables=tables, guide=guide) if tables else None
