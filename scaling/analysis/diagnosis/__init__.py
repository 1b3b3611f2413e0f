"""Findings from records. A new rule is a function and a row in RULES."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, get_args

from scaling.analysis.diagnosis import bandwidth, ceilings, machines, odd, runs, transports
from scaling.analysis.diagnosis.evidence import Evidence, Job, ports_of
from scaling.analysis.grouping import grouped
from scaling.analysis.links import shares
from scaling.records.base import Record
from scaling.records.findings import Diagnosis, Finding, Severity, Unchecked
from scaling.records.links import Links
from scaling.records.machine import Ports, Topology
from scaling.records.roofline import Roofline
from scaling.records.runs import Collective, Run, Train


class Rule(NamedTuple):
    check: str  # a key of NEEDS, unless the rule only adds to what others find
    subjects: Callable[[Evidence], Iterable[Any]]  # only those with enough in them to judge
    judge: Callable[[Any], Iterator[Finding]]


_LOG = "a log made with NCCL_DEBUG=INFO"
_NODE = "`scaling doctor` on a GPU node, or a result measured on one"
_STEP = "a profiler trace, or a `scaling.train` result with its breakdown"
NEEDS = {
    "run-failed": "a result or a log",
    "wrong-data": "a run that verified its data, as nccl-tests does with -c 1",
    "single-rank": "a collective's result, or an nccl-tests log with its device list",
    "socket-fallback": _LOG,
    "no-gpudirect": _LOG,
    "host-staged": _LOG,
    "nccl-setting": _LOG,
    "nic-choice": f"{_LOG}, of a run over RDMA",
    "low-bandwidth": "a sweep to 32 MiB or more, with its device list, on GPUs of known fabrics",
    "slow-link": "a `scaling.links` result of three ranks or more",
    "slow-rank": "a `scaling.links` or `scaling.train` result, or several ranks' profiler traces",
    "slow-gpu": "a `scaling.roofline` result of a GPU that is in the catalogue",
    "congestion": "a study with sweeps on two nodes and on more",
    "nvlink-inactive": "`nvidia-smi nvlink -s` or `topo -m`, with MIG off",
    "port-down": "`ibstat`, `ibstatus` or `ibv_devinfo`",
    "degraded-link": "`ibstat` or `ibstatus`, or a GPU node's own figures",
    "error-counters": _NODE,
    "pcie-path": "`nvidia-smi topo -m` of two GPUs or more",
    "hidden-topology": "`nvidia-smi topo -m` with NICs in it",
    "iommu": _NODE,
    "acs": "root: `lspci -vvv | grep ACSCtl` should show SrcValid- except in a virtual machine",
    "container-limits": _NODE,
    "cpu-binding": "a result measured on GPUs",
    "throttled": "a `scaling.train` or `scaling.roofline` result measured on GPUs",
    "odd-node": "a result of two nodes or more, or several nodes' listings",
    "host-stall": _STEP,
    "communication-bound": _STEP,
    "low-efficiency": "training throughput at two rank counts or more",
}


def _connected(e: Evidence) -> list[Job]:
    return e.connected


def _with_ports(e: Evidence) -> list[Topology | Ports]:
    return [each for each in e.machines if ports_of(each) or getattr(each, "error", None)]


def _gpu_nodes(e: Evidence) -> list[Topology]:
    return [each for each in e.topologies if each.gpus and each.system]


def _with_nvlink_state(e: Evidence) -> list[Topology]:
    return [
        each
        for each in e.topologies
        if any((gpu.nvlinks is not None or each.links) and not gpu.mig for gpu in each.gpus)
    ]


def _explained(e: Evidence) -> list[Train]:
    return [run for run in e.of(Train) if run.breakdown_s]


def _caveats(e: Evidence) -> list[Run | Topology | Ports]:
    return [each for each in (*e.runs, *e.listings) if each.warnings]


RULES = [
    Rule("run-failed", lambda e: e.runs, runs.run_failed),
    Rule("run-failed", lambda e: e.jobs, transports.complaints),
    Rule("run-warning", _caveats, runs.own_warnings),
    Rule("wrong-data", lambda e: filter(runs.verifies, e.runs), runs.wrong_data),
    Rule("single-rank", lambda e: [r for r in e.of(Collective) if r.world_size], runs.single_rank),
    Rule("socket-fallback", _connected, transports.socket_fallback),
    Rule("no-gpudirect", _connected, transports.no_gpudirect),
    Rule("host-staged", _connected, transports.host_staged),
    Rule("host-staged", _connected, transports.network_inside_a_node),
    Rule(
        "nccl-setting",
        lambda e: [j for j in e.jobs if j.log.network or j.log.variables],
        transports.logged_settings,
    ),
    Rule("nccl-setting", lambda e: [t for t in e.topologies if t.system], transports.node_settings),
    Rule(
        "nic-choice",
        lambda e: [j for j in e.connected if any(d.tag for d in j.log.devices)],
        transports.nic_choice,
    ),
    Rule(
        "low-bandwidth",
        lambda e: [p for p in bandwidth.plateaus(e) if p.healthy and p.healthy.floor],
        bandwidth.against_expected,
    ),
    Rule("expected-bandwidth", bandwidth.plateaus, bandwidth.against_expected),
    Rule("collapse", bandwidth.plateaus, bandwidth.collapse),
    Rule("congestion", bandwidth.scales, bandwidth.congestion),
    Rule("slow-link", lambda e: [r for r in e.of(Links) if shares(r.pairs)], runs.slow_links),
    Rule(
        "slow-rank",
        lambda e: [
            r for r in e.of(Links) if (r.matmul_flops_per_s or [])[1:] and not r.oversubscribed
        ],
        runs.slow_links,
    ),
    Rule(
        "slow-rank",
        lambda e: [r for r in e.of(Train) if r.stragglers is not None and r.world_size > 1],
        runs.stragglers,
    ),
    Rule("slow-rank", runs.traced_jobs, runs.slow_traced_rank),
    Rule("slow-gpu", lambda e: filter(ceilings.whole_gpus, e.of(Roofline)), ceilings.slow_gpu),
    Rule("nvlink-inactive", _with_nvlink_state, machines.nvlink_inactive),
    Rule("port-down", _with_ports, machines.port_down),
    Rule(
        "degraded-link",
        lambda e: [m for m in e.machines if any(p.rate_gbps for p in ports_of(m))],
        machines.degraded_ports,
    ),
    Rule("degraded-link", _gpu_nodes, machines.narrow_pcie),
    Rule(
        "error-counters",
        lambda e: filter(machines.counters_of, e.topologies),
        machines.error_counters,
    ),
    Rule("pcie-path", lambda e: [t for t in e.topologies if t.links], machines.pcie_path),
    Rule(
        "hidden-topology",
        lambda e: [t for t in e.topologies if t.gpus and t.nics],
        machines.hidden_topology,
    ),
    Rule(
        "iommu", lambda e: [t for t in _gpu_nodes(e) if t.system and t.system.iommu], machines.iommu
    ),
    Rule("container-limits", _gpu_nodes, machines.container_limits),
    Rule(
        "cpu-binding",
        lambda e: [r for r in e.runs if r.backend == "nccl" and r.topology],
        runs.cpu_binding,
    ),
    Rule(
        "throttled",
        lambda e: [r for r in e.runs if any(u.throttled is not None for u in runs.gpu_uses(r))],
        runs.throttled,
    ),
    Rule("odd-node", lambda e: e.clusters, odd.odd_node),
    Rule("host-stall", _explained, runs.host_stall),
    Rule("communication-bound", _explained, runs.communication_bound),
    Rule("low-efficiency", lambda e: e.curves, runs.low_efficiency),
]


def diagnose(records: Sequence[Record]) -> Diagnosis:
    evidence = Evidence(records)
    findings: list[Finding] = []
    made = set()
    for rule in RULES:
        for subject in rule.subjects(evidence):
            made.add(rule.check)
            findings += rule.judge(subject)
    # Many runs may show one thing, and it is said once.
    same = grouped(findings, lambda each: (each.id, each.severity, each.message, *each.evidence))
    merged = [
        group[0].model_copy(update={"sources": list(dict.fromkeys(f.sources[0] for f in group))})
        for group in same
    ]
    made |= {each.id for each in merged}
    return Diagnosis(
        findings=sorted(merged, key=lambda each: get_args(Severity).index(each.severity)),
        checked=[check for check in NEEDS if check in made],
        unchecked=[Unchecked(id=check, needs=NEEDS[check]) for check in NEEDS if check not in made],
    )
