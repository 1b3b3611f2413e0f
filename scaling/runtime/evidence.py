"""The fabric that a run really used."""

import os
from typing import Any

from scaling.hardware import fabrics
from scaling.readers import nccl_log
from scaling.records.runs import NO_FABRIC
from scaling.runtime.world import World


def fabric_used(world: World) -> tuple[str | None, list[str]]:
    """The label and the evidence for it. Every rank asks, once data has moved."""
    if world.nccl_log is None:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "its default interface")
        local = interface in ("lo", "lo0") or world.nodes == 1
        return "loopback" if local else "tcp", [f"gloo on {interface}"]
    if world.size == 1:
        return NO_FABRIC, []
    text = world.nccl_log.read_text(errors="replace") if world.nccl_log.exists() else ""
    log = nccl_log.read(text.splitlines())
    own = fabrics.hops(log, world.rank, world.ranks, world.topology)

    def decide(sent: list[Any]) -> Any:
        hops = [fabrics.Hop(**hop) for rank in sent for hop in rank]
        return fabrics.slowest(hops), list(dict.fromkeys(hop.evidence for hop in hops))

    label, evidence = world.control.agree([hop.model_dump() for hop in own], decide)
    return label, evidence
