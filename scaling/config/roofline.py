"""The shape of conf/roofline.yaml."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from scaling.config.section import Section

Part = Literal["matmul", "memory", "fusion", "ladder"]


class Roofline(Section):
    parts: Annotated[list[Part], Field(min_length=1)]
    sizes: Annotated[list[PositiveInt], Field(min_length=1)] | None
    seconds: PositiveFloat
