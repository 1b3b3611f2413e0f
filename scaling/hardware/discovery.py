"""This machine's topology: what NVML says of the GPUs, joined with what sysfs says of the rest."""

import socket
from pathlib import Path

from scaling.hardware import nvml, sysfs, system
from scaling.records.machine import Topology


def discover(root: Path = Path("/sys")) -> Topology:
    """Never fails: without a driver or sysfs, the lists are empty."""
    driver_version, gpus, links = nvml.survey()
    numa_nodes = sysfs.numa_nodes(root)
    nics = sysfs.nics(root)

    gpu_places = [sysfs.place(root, gpu.pci_address) for gpu in gpus]
    for gpu, place in zip(gpus, gpu_places, strict=True):
        if place:
            gpu.numa_node, gpu.cores = place.numa_node, place.cores
    for nic in nics:
        place = sysfs.place(root, nic.pci_address)
        nic.numa_node = place.numa_node if place else None
        nic.gpu_distances = [sysfs.distance(place, each, len(numa_nodes)) for each in gpu_places]

    return Topology(
        origin="measured",
        host=socket.gethostname(),
        driver_version=driver_version,
        gpus=gpus,
        nics=nics,
        links=links,
        numa_nodes=numa_nodes,
        ipoib_interfaces=sysfs.ipoib_interfaces(root),
        system=system.survey(root, [gpu.pci_address for gpu in gpus]),
    )
