"""Rules on the paths that NCCL took."""

from collections.abc import Iterator, Mapping

from scaling.analysis.diagnosis.evidence import Job, found, gpu_of, named, ports_of
from scaling.records.findings import Finding, Severity
from scaling.records.machine import Topology

_FAST_INTERFACES = ("ib", "hsn")  # IP over InfiniBand, and over Slingshot
_OFF = {
    "NCCL_P2P_DISABLE": ("1",),
    "NCCL_P2P_LEVEL": ("LOC", "0"),
    "NCCL_SHM_DISABLE": ("1",),
    "NCCL_IB_DISABLE": ("1",),
    "NCCL_NET": ("SOCKET",),
    "NCCL_NET_GDR_LEVEL": ("LOC", "0"),
}
_TUNING = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS", "NCCL_TOPO_FILE")
_FATAL = ("Watchdog", "Got completion", "Cuda failure", "Duplicate GPU", "shared memory")


def socket_fallback(job: Job) -> Iterator[Finding]:
    if "NET/Socket" not in job.log.transports and not job.chose_sockets:
        return
    interfaces = sorted({each.name for each in job.log.devices if each.network == "Socket"})
    fast = [name for name in interfaces if name.startswith(_FAST_INTERFACES)]
    fast += sorted({p.device for each in job.machines for p in ports_of(each) if p.active})
    used = "a job across nodes would go" if job.chose_sockets else "channels go"
    evidence = [f"{used} via NET/Socket, on {', '.join(interfaces) or 'an unnamed interface'}"]
    evidence += job.remarks("No device found", "libibverbs")
    evidence += job.settings("NCCL_IB_DISABLE", "NCCL_NET", "NCCL_IB_HCA")
    severity: Severity = "warning"
    message = "NCCL used TCP sockets, which are several times slower than RDMA"
    fix = (
        "Unset NCCL_IB_DISABLE and NCCL_NET. Give the job libibverbs and /dev/infiniband, or on "
        "EFA and Slingshot the aws-ofi-nccl plugin. `ibstat` shows whether the node has RDMA."
    )
    if job.asked == "ethernet":
        severity, message, fix = "info", "NCCL used TCP sockets, as was asked", "Nothing to do."
    elif fast:
        severity, message = "error", "NCCL fell back to TCP sockets on nodes with a faster network"
        evidence.append(f"the nodes have {', '.join(fast)}")
    elif any(each.origin == "measured" for each in job.topologies):
        severity = "info"
        evidence.append("the job saw no active RDMA port, so sockets are all that it has")
    yield found("socket-fallback", severity, message, evidence, fix, job.name)


def no_gpudirect(job: Job) -> Iterator[Finding]:
    networks = _rdma(job)
    if not networks or job.log.gdrdma:
        return
    evidence = [f"channels via {', '.join(networks)} are not marked GDRDMA"]
    evidence += job.remarks("GPU Direct") + job.settings("NCCL_NET_GDR_LEVEL")
    distances = {d for each in job.topologies for nic in each.nics for d in nic.gpu_distances if d}
    severity: Severity = "warning"
    if _geforce(job):
        severity = "info"
        evidence.append("GeForce cards have no GPUDirect RDMA")
    elif distances and not distances & {"PIX", "PXB"}:
        severity = "info"
        evidence.append("no NIC shares a PCIe switch with a GPU, so NCCL leaves it off by design")
    fix = (
        "Load nvidia-peermem, or use the open kernel driver, which has DMA-BUF. If the log blames "
        "the distance, choose a NIC nearer the GPU with NCCL_IB_HCA, or measure whether "
        "NCCL_NET_GDR_LEVEL=SYS helps. Some cloud machines do not offer it."
    )
    message = "network traffic is copied through host memory: GPUDirect RDMA is not in use"
    yield found("no-gpudirect", severity, message, evidence, fix, job.name)


def host_staged(job: Job) -> Iterator[Finding]:
    if "SHM" not in job.log.transports:
        return
    turned_off = [each for each in _turned_off(job.log.variables) if "_P2P_" in each]
    evidence = ["channels go via SHM", *turned_off, *job.remarks("P2P")]
    labels = [link.nvlink for each in job.topologies for link in each.links if link.label]
    gpu = gpu_of(job.run)
    # Bridged pairs, and a cube mesh, leave other pairs with PCIe alone.
    joined = all(labels) if labels else bool(gpu and gpu.nvlink_busbw_bytes_per_s and gpu.mesh != 8)
    none = _geforce(job) or (
        not any(labels) if labels else bool(gpu and not gpu.nvlink_bytes_per_s)
    )
    severity: Severity = "info"
    message = "GPUs of one node exchange data through host memory"
    fix = "Usual without NVLink. `nvidia-smi topo -p2p r` shows which pairs could do without."
    if job.asked == "pcie":
        message, fix = f"{message}, as was asked", "Nothing to do."
    elif joined or (turned_off and not none):
        severity = "error" if joined else "warning"
        message += ", although NVLink joins them" if joined else ": peer-to-peer is turned off"
        fix = (
            "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, in /etc/nccl.conf too. Let every rank see "
            "all of its node's GPUs, and check that the fabric manager runs."
        )
    yield found("host-staged", severity, message, evidence, fix, job.name)


def network_inside_a_node(job: Job) -> Iterator[Finding]:
    networks = [each for each in job.log.transports if each.startswith("NET/")]
    if networks and job.run and job.run.nodes == 1 and job.asked == "auto":
        yield found(
            "container-limits",
            "warning",
            "GPUs of one node talk through the network",
            [f"there is one host, and channels go via {', '.join(networks)}"],
            "Run a node's ranks in one container, with all its GPUs visible and /dev/shm shared.",
            job.name,
        )


def nic_choice(job: Job) -> Iterator[Finding]:
    listed = [each for each in job.log.devices if each.network == "IB"]
    if not _rdma(job):
        return
    names = sorted({f"{each.name} ({each.tag})" for each in listed})
    fix = "Name the compute ports, and only those, as in NCCL_IB_HCA==mlx5_0,mlx5_1."
    if len({each.tag for each in listed}) > 1:
        message = "NCCL was offered both InfiniBand and RoCE ports, and may mix them"
        yield found("nic-choice", "info", message, [", ".join(names)], fix, job.name)
    for machine in job.machines[:1]:
        active = [port for port in ports_of(machine) if port.active]
        best = max((port.rate_gbps or 0 for port in active), default=0)
        fastest = [port.device for port in active if port.rate_gbps == best]
        used = [name for name in fastest if name in {each.name for each in listed}]
        sized = job.run if job.run and job.run.nodes else job.log
        if sized.nodes and len(used) < min(len(fastest), (sized.world_size or 0) // sized.nodes):
            message = f"NCCL was offered {len(used)} of a node's {len(fastest)} fastest ports"
            evidence = [f"it lists {', '.join(names)}", f"active: {', '.join(fastest)}"]
            evidence += job.settings("NCCL_IB_HCA")
            yield found("nic-choice", "warning", message, evidence, fix, job.name)


def logged_settings(job: Job) -> Iterator[Finding]:
    if job.run is None or job.run.origin == "imported":  # our own runs steer NCCL on purpose
        yield from _settings(job.log.variables, job.name)


def node_settings(node: Topology) -> Iterator[Finding]:
    yield from _settings(node.system.nccl_settings if node.system else {}, named(node))


def complaints(job: Job) -> Iterator[Finding]:
    if nvlink := job.remarks("between NVLINK connected"):
        message = "NCCL found peer-to-peer off between GPUs that NVLink joins"
        fix = "Restart nvidia-fabricmanager, whose version must match the driver's."
        yield found("nvlink-inactive", "error", message, nvlink, fix, job.name)
    fatal = [each for each in job.log.warnings if any(word in each for word in _FATAL)]
    if fatal:
        fix = (
            "The first of these is nearest the cause. After a timeout, look for the rank that did "
            "not reach that collective, then test every pair with `scaling.links`."
        )
        yield found("run-failed", "error", "NCCL failed or timed out", fatal, fix, job.name)
    if others := [each for each in job.log.warnings if each not in fatal + nvlink]:
        fix = "Some are harmless, such as a plugin that finds no device. Search for the words."
        yield found("run-warning", "info", "NCCL printed warnings", others, fix, job.name)


def _settings(variables: Mapping[str, str], name: str) -> Iterator[Finding]:
    fix = "Unless it is meant, unset it: in the job, the image, /etc/nccl.conf and ~/.nccl.conf."
    if off := _turned_off(variables):
        yield found("nccl-setting", "warning", "a setting turns a fast path off", off, fix, name)
    tuned = [f"{each}={variables[each]}" for each in _TUNING if each in variables]
    tuned += ["NCCL_NVLS_ENABLE=0"] * (variables.get("NCCL_NVLS_ENABLE") == "0")
    if tuned:
        yield found(
            "nccl-setting", "info", "a setting overrules NCCL's own choice", tuned, fix, name
        )


def _turned_off(variables: Mapping[str, str]) -> list[str]:
    return [f"{k}={variables[k]}" for k in _OFF if variables.get(k, "").upper() in _OFF[k]]


def _rdma(job: Job) -> list[str]:
    return [each for each in job.log.transports if "NET/" in each and each != "NET/Socket"]


def _geforce(job: Job) -> bool:
    names = [rank.device_name for rank in (job.run and job.run.ranks) or []]
    names += [gpu.name for each in job.topologies for gpu in each.gpus]
    return any("GeForce" in (name or "") for name in names)
