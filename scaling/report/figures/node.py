"""A node drawn as a tree: CPU sockets, PCIe switches, GPUs and NICs, with NVLinks beneath."""

from collections.abc import Callable, Sequence
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Arc, Rectangle

from scaling.records.machine import Gpu, Nic, Topology
from scaling.report.figures import style

Device = Gpu | Nic
_SWITCH = {"PIX", "PXB"}
_SOCKET = _SWITCH | {"PHB", "NODE"}
_LINK_LAYERS = {"InfiniBand": "infiniband", "Ethernet": "roce"}
_SOCKET_Y, _SWITCH_Y, _DEVICE_Y = 2.0, 1.1, 0.0


def trees(nodes: Sequence[tuple[str, Topology]]) -> Figure:
    drawn, all_axes = style.panels(len(nodes), height=2.9, columns=1)
    for axes, (name, node) in zip(all_axes, nodes, strict=True):
        _draw(axes, node)
        style.set_title(axes, node.origin, name)
    return drawn


def tree(node: Topology) -> list[list[list[Device]]]:
    """Devices by socket and then by switch, as far as their distances tell.

    Between two GPUs an NVLink hides the PCIe path, so NICs and NUMA nodes tell most of it.
    """
    devices: list[Device] = [*node.gpus, *(nic for nic in node.nics if any(nic.gpu_distances))]
    sockets = _joined(devices, lambda a, b: _distance(node, a, b) in _SOCKET or _same_cpu(a, b))
    far = [nic for socket in sockets if isinstance(socket[0], Nic) for nic in socket]
    sockets = [socket for socket in sockets if isinstance(socket[0], Gpu)] + [far] * bool(far)
    return [_joined(each, lambda a, b: _distance(node, a, b) in _SWITCH) for each in sockets]


def _joined(devices: list[Device], near: Callable[[Device, Device], bool]) -> list[list[Device]]:
    groups: list[list[int]] = []
    for index, device in enumerate(devices):
        own = [group for group in groups if any(near(devices[at], device) for at in group)]
        groups = [group for group in groups if group not in own]
        groups.append(sorted([index, *(at for group in own for at in group)]))
    return [[devices[at] for at in group] for group in sorted(groups)]


def _distance(node: Topology, gpu: Device, other: Device) -> str | None:
    if isinstance(gpu, Nic):
        return None
    if isinstance(other, Nic):
        return dict(zip(map(id, node.gpus), other.gpu_distances, strict=False)).get(id(gpu))
    link = node.link(gpu.index, other.index)
    return link.label if link else None


def _same_cpu(a: Device, b: Device) -> bool:
    if a.numa_node is not None and b.numa_node is not None:
        return a.numa_node == b.numa_node
    return isinstance(a, Gpu) and isinstance(b, Gpu) and bool(a.cores) and a.cores == b.cores


def _draw(axes: Axes, node: Topology) -> None:
    sockets = tree(node)
    order = [device for socket in sockets for switch in socket for device in switch]
    x = {id(device): float(place) for place, device in enumerate(order)}
    size = min(9, 150 / len(order))
    for socket in sockets:
        own = [device for switch in socket for device in switch]
        numa = sorted({device.numa_node for device in own if device.numa_node is not None})
        if len(own) == 1 and not numa and isinstance(own[0], Gpu):
            continue  # nothing says where it hangs
        name = f"NUMA {', '.join(map(str, numa))}" if numa else "CPU"
        name = "near no GPU" if isinstance(own[0], Nic) else name
        _bar(axes, [x[id(each)] for each in own], _SOCKET_Y, name, "#555555", size)
        for switch in socket:
            places = [x[id(each)] for each in switch]
            if switch[1:]:
                _bar(axes, places, _SWITCH_Y, "PCIe switch", style.colour("pcie"), size)
                _wires(axes, [fmean(places)], _SWITCH_Y, _SOCKET_Y, "pcie")
            _wires(axes, places, _DEVICE_Y, _SWITCH_Y if switch[1:] else _SOCKET_Y, "pcie")
    for device in order:
        _device(axes, device, x[id(device)], size)
    _nvlinks(axes, node, {gpu.index: x[id(gpu)] for gpu in node.gpus}, size)
    axes.set(xlim=(-0.6, max(len(order), 8) - 0.4), ylim=(-2, 2.4))
    axes.set_axis_off()


def _device(axes: Axes, device: Device, x: float, size: float) -> None:
    if isinstance(device, Gpu):
        name, colour = f"GPU\n{device.index}", "#222222"
    else:
        layer = device.ports[0].link_layer if device.ports else None
        name = f"NIC\n{device.name.removeprefix('NIC')[-8:]}"
        colour = style.colour(_LINK_LAYERS.get(layer or "") if device.rdma else None, other=4)
        size -= 1.5
    box = Rectangle((x - 0.45, _DEVICE_Y - 0.38), 0.9, 0.76, fc="white", ec=colour, zorder=3)
    axes.add_patch(box)
    axes.text(x, _DEVICE_Y, name, ha="center", va="center", size=size, zorder=4)


def _nvlinks(axes: Axes, node: Topology, x: dict[int, float], size: float) -> None:
    links = [link for link in node.links if link.nvlink and link.a in x and link.b in x]
    labels, colour = sorted({str(link.label) for link in links}), style.colour("nvlink")
    if len(labels) == 1 and len(links) == len(node.links) > 1:
        _wires(axes, list(x.values()), -1.1, _DEVICE_Y, "nvlink")
        _bar(axes, list(x.values()), -1.1, f"NVLink between every two: {labels[0]}", colour, size)
        return
    widest = max((abs(x[link.a] - x[link.b]) for link in links), default=1)
    for link in links:
        span, centre = abs(x[link.a] - x[link.b]), ((x[link.a] + x[link.b]) / 2, _DEVICE_Y - 0.38)
        width = 1.2 + 1.6 * labels.index(str(link.label))
        depth = 0.5 + 2.4 * span / max(widest, 3)
        axes.add_patch(Arc(centre, span, depth, theta1=180, color=colour, lw=width))
    for index, label in enumerate(labels):
        axes.plot([], [], color=colour, lw=1.2 + 1.6 * index, label=f"NVLink: {label}")
    if labels:
        axes.legend(loc="lower right")


def _bar(axes: Axes, places: list[float], y: float, name: str, colour: str, size: float) -> None:
    left, width = min(places) - 0.45, max(places) - min(places) + 0.9
    axes.add_patch(
        Rectangle((left, y - 0.22), width, 0.44, fc="white", ec=colour, lw=1.5, zorder=3)
    )
    axes.text(left + width / 2, y, name, ha="center", va="center", size=size, zorder=4)


def _wires(axes: Axes, places: list[float], low: float, high: float, fabric: str) -> None:
    axes.vlines(places, low, high, color=style.colour(fabric), lw=1.5)
