"""What a study tells a run about its place. No user sets it, so it is not an override."""

import os
from typing import Self

from pydantic import BaseModel

from scaling.records.runs import Emulation

VARIABLE = "SCALING_ASSIGNMENT"


class Assignment(BaseModel):
    id: str | None = None
    study: str | None = None
    repeat: int | None = None
    variant: dict[str, str] | None = None
    emulation: Emulation | None = None

    @classmethod
    def received(cls) -> Self:
        return cls.model_validate_json(os.environ.get(VARIABLE) or "{}")

    def variables(self) -> dict[str, str]:
        return {VARIABLE: self.model_dump_json()}
