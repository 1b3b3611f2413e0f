"""Records that describe a machine, and the paths that NCCL took through it."""

from typing import Literal

from scaling.records.base import Fields, Record


class Gpu(Fields):
    index: int
    name: str | None = None
    uuid: str | None = None
    cores: list[int] | None = None


class Nic(Fields):
    name: str


class Link(Fields):
    a: int
    b: int
    label: str | None


class Topology(Record):
    kind: Literal["topology"] = "topology"
    host: str | None = None
    gpus: list[Gpu] = []
    nics: list[Nic] = []
    links: list[Link] = []


class NcclLog(Record):
    kind: Literal["nccl_log"] = "nccl_log"
    transports: list[str] = []
    gdrdma: bool | None = None
    nccl_version: str | None = None
