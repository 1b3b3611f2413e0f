"""What every record has."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

FORMAT = 1

Origin = Literal["measured", "emulated", "imported", "predicted"]
Status = Literal["ok", "partial", "failed"]


class Fields(BaseModel):
    """A record or a part of one. Fields that a later release added survive loading."""

    model_config = ConfigDict(extra="allow")


class Record(Fields):
    format: int = FORMAT
    kind: str
    origin: Origin
    status: Status = "ok"


class Importable(Record):
    """Of a kind that another tool's output may give."""

    source: str | None = None  # the file that it was read from
