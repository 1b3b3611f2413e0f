"""What a GPU costs for an hour: by the user's word, or from prices.yaml."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from scaling.hardware import catalogue

ANY = ""  # the key of a price for every device


@dataclass(frozen=True)
class Price:
    usd_per_gpu_hour: float
    source: str
    date: str | None = None


@dataclass(frozen=True)
class Prices:
    provider: str = "aws"
    own: Mapping[str, float] = field(default_factory=dict)  # by the catalogue's key, or ANY

    def of(self, device: str | None) -> Price | None:
        gpu = catalogue.recognise(device or "")
        key = gpu.key if gpu else ANY
        if own := self.own.get(key) or self.own.get(ANY):
            return Price(own, "as given")
        table = _table()
        listed = table["providers"][self.provider]
        if key not in listed["usd"]:
            return None
        source = f"{listed['name']} on demand, from {table['source']}"
        return Price(listed["usd"][key], source, str(table["date"]))


def providers() -> list[str]:
    return list(_table()["providers"])


@cache
def _table() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_name("prices.yaml").read_bytes())
