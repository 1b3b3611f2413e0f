"""The shape of conf/roofline.yaml."""

from pydantic import PositiveFloat

from scaling.config.section import Section


class Roofline(Section):
    seconds: PositiveFloat
