"""From what each rank has to say when a run goes wrong, to the one cause."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from scaling.records.machine import Topology
from scaling.records.silence import no_word_from, ranks_named

_MOST_HOSTS = 4


class Account(BaseModel):
    rank: int
    doing: str = ""
    advice: str | None = None
    progress: tuple[int, int] = (0, 0)
    place: str = ""
    error: str | None = None
    echo: bool = False  # the error is the backend's, and may only follow from another rank's end
    signal: str | None = None
    missed: int | None = None  # the rank whose heart it heard stop
    stalled_s: float | None = None
    oom_kill: bool = False  # its host's kernel has killed some process since the run began


class Roll(BaseModel):
    size: int
    hosts: dict[int, str]  # as far as they are known
    arrived: set[int]
    accounts: list[Account]  # the first to speak comes first

    def absent(self) -> list[int]:
        answered = {each.rank for each in self.accounts}
        missed = {each.missed for each in self.accounts}
        return [rank for rank in range(self.size) if rank not in answered or rank in missed]


def cause_of(roll: Roll, timeout_s: float, name_absent: bool = True) -> str:
    accounts = roll.accounts
    if own := [each for each in accounts if each.error and not each.echo]:
        return str(min(own, key=lambda each: each.rank).error)
    behind = min(accounts, key=lambda each: each.progress)
    if name_absent and (absent := roll.absent()):
        return _absence(roll, absent, behind.doing, timeout_s)
    first = accounts[0]
    if first.error:
        return f"{first.error} (while {first.doing})"
    if signalled := [each for each in accounts if each.signal]:
        some = _named([each.rank for each in signalled], roll.hosts)
        who = "the run" if len(signalled) == len(accounts) else some
        return f"{who} was stopped by {signalled[0].signal} while {behind.doing}"
    return _hang(roll, behind, first.stalled_s or timeout_s)


def peer_to_peer_advice(
    node: Topology, uuids: Sequence[str | None], variables: Mapping[str, str]
) -> str | None:
    """For a hang in a first collective, if some of the GPUs in use are joined only by PCIe."""
    used = {gpu.index for gpu in node.gpus if gpu.uuid and gpu.uuid in uuids}
    on_pcie = any(not link.nvlink and {link.a, link.b} <= used for link in node.links)
    if not on_pcie or variables.get("NCCL_P2P_DISABLE") == "1":
        return None
    iommu = node.system and node.system.iommu
    return (
        "These GPUs are joined by PCIe: run again with peer-to-peer off, nccl.NCCL_P2P_DISABLE=1. "
        "If that works, suspect ACS on the PCIe switches (as root, lspci -vvv | grep ACSCtl) and "
        f"the IOMMU{f', which is {iommu} here' if iommu else ''}."
    )


def _absence(roll: Roll, absent: list[int], doing: str, timeout_s: float) -> str:
    who = no_word_from(absent) + _on(absent, roll.hosts)
    waited = roll.accounts[0].missed is not None or roll.accounts[0].stalled_s
    within = f" within timeout={timeout_s:g} s" if waited else ""
    if not roll.arrived.intersection(absent):
        return f"{who}{within}: it never arrived"
    here = {roll.hosts.get(each.rank) for each in roll.accounts}
    if waited and len(here) == 1 and len({*roll.hosts.values()} - here) > 1:
        return f"{here.pop()} is cut off: {who}{within}, while {doing}"
    if waited:
        return f"{who}{within}, while {doing}: it froze, died or lost its link"
    hosts = {roll.hosts.get(rank) for rank in absent}
    short = any(each.oom_kill and roll.hosts.get(each.rank) in hosts for each in roll.accounts)
    how = ", and its host ran out of memory and killed a process" if short else ""
    return f"{who} while {doing}: it died{how}"


def _hang(roll: Roll, behind: Account, seconds: float) -> str:
    late = [each.rank for each in roll.accounts if each.progress == behind.progress]
    if len(late) == len(roll.accounts) > 1:
        what = "every rank is alive and none is behind, so suspect a link or a GPU"
    else:
        what = f"{_named(late, roll.hosts)} is alive, and stuck in {behind.place}"
    advice = behind.advice or "If it is only slow, raise timeout."
    return f"the run hung for {seconds:g} s while {behind.doing}: {what}. {advice}"


def _named(ranks: Sequence[int], hosts: Mapping[int, str]) -> str:
    return ranks_named(ranks) + _on(ranks, hosts)


def _on(ranks: Sequence[int], hosts: Mapping[int, str]) -> str:
    known = list(dict.fromkeys(hosts[rank] for rank in ranks if rank in hosts))
    more = f" and {len(known) - _MOST_HOSTS} more hosts" * (len(known) > _MOST_HOSTS)
    return f" on {', '.join(known[:_MOST_HOSTS])}{more}" if known else ""
