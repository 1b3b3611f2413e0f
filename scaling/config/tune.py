"""The shape of conf/tune.yaml."""

from pydantic import PositiveFloat

from scaling.config.section import Section


class Tune(Section):
    seconds: PositiveFloat
    change_numerics: bool
