"""The interface for gloo, which would otherwise use whatever the host's name resolves to.

On Debian that is 127.0.1.1, which no other node can reach, and on macOS it is often nothing.
"""

import ipaddress
import socket
from collections.abc import Sequence

import psutil

LOOPBACK = "127.0.0.1"


def source_address(towards: str) -> str:
    """This host's address on its route to `towards`. No packet is sent."""
    family, kind, _, _, address = socket.getaddrinfo(towards, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def interface_towards(addresses: Sequence[str]) -> str | None:
    """The interface that leads to the first of the ranks' addresses that is not loopback."""
    outside = [each for each in addresses if not ipaddress.ip_address(each).is_loopback]
    own = source_address(outside[0]) if outside else LOOPBACK
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return name
    return None
