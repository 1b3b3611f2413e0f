"""NICs, NUMA nodes and the PCI tree, as Linux shows them. What cannot be read is None."""

import re
from dataclasses import dataclass
from pathlib import Path

from scaling.records.machine import ETHERNET, INFINIBAND, Nic, NumaNode, Port

LINK_LAYERS = {"1": ETHERNET, "32": INFINIBAND}  # ARPHRD_* in linux/if_arp.h
INTERFACE_STATES = {"up": "Active", "down": "Down", "lowerlayerdown": "Down"}
ERROR_COUNTERS = [
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "hw_counters/packet_seq_err",
    "hw_counters/local_ack_timeout_err",
]


@dataclass(frozen=True)
class Place:
    """Where a device is plugged in."""

    chain: list[str]  # its host bridge, each bridge below that, and itself
    numa_node: int | None
    cores: list[int] | None


def place(root: Path, pci_address: str | None) -> Place | None:
    if pci_address is None:
        return None
    folder = root / "bus/pci/devices" / pci_address
    chain = _pci_chain(folder)
    if not chain:
        return None
    node = _number(folder / "numa_node", r"^\d+")  # -1 where the firmware names none
    return Place(chain, None if node is None else int(node), _cores(folder / "local_cpulist"))


def distance(a: Place | None, b: Place | None, numa_nodes: int) -> str | None:
    """The PCIe path between two devices, in the words of `nvidia-smi topo -m`."""
    if a is None or b is None:
        return None
    shared = len(set(a.chain) & set(b.chain))
    if shared > 1:
        # Below one switch's upstream port, each has only a downstream port and itself.
        return "PIX" if max(len(a.chain), len(b.chain)) - shared <= 2 else "PXB"
    if shared == 1:
        return "PHB"
    if a.numa_node is None or b.numa_node is None:
        return "NODE" if numa_nodes == 1 else None
    return "NODE" if a.numa_node == b.numa_node else "SYS"


def numa_nodes(root: Path) -> list[NumaNode]:
    nodes = []
    for folder in _entries(root / "devices/system/node"):
        if match := re.fullmatch(r"node(\d+)", folder.name):
            kib = _number(folder / "meminfo", r"(?<=MemTotal:) *\d+")
            memory = None if kib is None else int(kib) * 1024
            cores = _cores(folder / "cpulist")
            nodes.append(NumaNode(index=int(match[1]), cores=cores, memory_bytes=memory))
    return nodes


def nics(root: Path) -> list[Nic]:
    """RDMA devices, then the physical interfaces that belong to none of them."""
    rdma = [_rdma_nic(folder) for folder in _entries(root / "class/infiniband")]
    taken = {name for nic in rdma for name in nic.interfaces}
    plain = [
        _plain_nic(folder)
        for folder in _entries(root / "class/net")
        if folder.name not in taken and _entries(folder / "device")
    ]
    return rdma + plain


def ipoib_interfaces(root: Path) -> list[str]:
    return [each.name for each in _entries(root / "class/net") if _link_layer(each) == INFINIBAND]


def _rdma_nic(folder: Path) -> Nic:
    ports = [
        Port(
            device=folder.name,
            number=int(port.name),
            state=text(port / "state").partition(": ")[2].capitalize() or None,  # "4: ACTIVE"
            rate_gbps=_number(port / "rate", r"^[\d.]+(?= Gb)"),  # "400 Gb/sec (4X NDR)"
            link_layer=text(port / "link_layer") or None,
            physical_state=text(port / "phys_state").partition(": ")[2] or None,
            lanes=int(_number(port / "rate", r"\d+(?=X)") or 0) or None,
            firmware=text(folder / "fw_ver") or None,
            counters={
                Path(name).name: int(count)
                for name in ERROR_COUNTERS
                if (count := _number(port / name, r"^\d+$")) is not None
            },
        )
        for port in _entries(folder / "ports")
    ]
    interfaces = [each.name for each in _entries(folder / "device/net")]
    return Nic(
        name=folder.name,
        rdma=True,
        pci_address=_pci_address(folder),
        ports=ports,
        interfaces=interfaces,
    )


def _plain_nic(folder: Path) -> Nic:
    mbit = _number(folder / "speed", r"^\d+")  # -1 on a virtual machine's NIC
    port = Port(
        device=folder.name,
        state=INTERFACE_STATES.get(text(folder / "operstate")),
        rate_gbps=mbit / 1000 if mbit else None,
        link_layer=_link_layer(folder),
    )
    return Nic(
        name=folder.name,
        rdma=False,
        pci_address=_pci_address(folder),
        ports=[port],
        interfaces=[folder.name],
    )


def _link_layer(interface: Path) -> str | None:
    return LINK_LAYERS.get(text(interface / "type"))


def _pci_address(nic: Path) -> str | None:
    chain = _pci_chain(nic / "device")
    return chain[-1] if chain else None


def _pci_chain(device: Path) -> list[str]:
    """From a link to devices/pci0000:00/0000:00:01.0/0000:01:00.0, those three names."""
    if not _entries(device):
        return []
    pci = r"pci[0-9a-f]+:[0-9a-f]{2}|[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
    return [part for part in device.resolve().parts if re.fullmatch(pci, part)]


def _cores(path: Path) -> list[int] | None:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text(path))  # "0-47,96-143"
    return [core for low, high in spans for core in range(int(low), int(high or low) + 1)] or None


def _number(path: Path, pattern: str) -> float | None:
    match = re.search(pattern, text(path))
    return float(match[0]) if match else None


def text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:  # a file may be there and still refuse, as `speed` does while a link is down
        return ""


def _entries(folder: Path) -> list[Path]:
    """In natural order, so that mlx5_2 comes before mlx5_10."""
    try:
        return sorted(
            folder.iterdir(), key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(9), each.name)
        )
    except OSError:
        return []
