"""What a prediction is asked. docs/what-if.md describes each field, as a flag."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WhatIf:
    """None keeps what was measured."""

    gpu: str | None = None
    precision: str | None = None
    mfu: float | None = None
    fabric: str | None = None
    network: str | None = None
    nics: int | None = None
    batch_size: int | None = None
    accumulation: int | None = None
    compression: str | None = None
    strategy: str | None = None
    checkpointing: bool = False
    parameters: int | None = None
    trainable: int | None = None
    context: int | None = None

    @property
    def changes_compute(self) -> bool:
        return bool(self.gpu or self.precision or self.mfu)

    @property
    def changes_links(self) -> bool:
        return bool(self.gpu or self.fabric or self.network or self.nics)
