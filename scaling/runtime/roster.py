"""What ranks tell each other before the group starts, and whether that adds up to a run."""

from collections import Counter
from collections.abc import Sequence

from pydantic import BaseModel

from scaling.config.limits import Device
from scaling.messages import counted
from scaling.runtime.placement import Seat


class Arrival(BaseModel):
    seat: Seat
    address: str
    device: Device
    gpu_uuid: str | None
    nccl_host: str  # NCCL_HOSTID, if set, lets ranks on one GPU pass for several hosts
    cuda_problem: str | None
    has_gpus: bool


def refusal(arrivals: Sequence[Arrival], asked: str, may_share: bool) -> str | None:
    """Why these ranks cannot run together with device=`asked`."""
    without = [each for each in arrivals if each.cuda_problem]
    if without and asked == "cuda":
        return f"device=cuda, but on {without[0].seat.host} {without[0].cuda_problem}"
    if without and len(without) < len(arrivals):
        return f"only some nodes can use CUDA; on {without[0].seat.host} {without[0].cuda_problem}"
    users = Counter((each.nccl_host, each.gpu_uuid) for each in arrivals if each.gpu_uuid)
    for (host, _), count in users.items():
        if count > 1 and not may_share:
            ranks = sum(each.nccl_host == host for each in arrivals)
            gpus = sum(other == host for other, _ in users)
            return (
                f"{host} has {ranks} ranks and {counted(gpus, 'GPU')}, and NCCL needs a GPU for "
                f"each rank: start {gpus} a node (--nproc_per_node {gpus}), or pass device=cpu"
            )
    return None


def unused_gpus(arrivals: Sequence[Arrival]) -> str | None:
    """The warning for a run that device=auto put on the CPU although it has GPUs."""
    for each in arrivals:
        if each.cuda_problem and each.has_gpus:
            return (
                f"{each.seat.host} has GPUs, but this run is on the CPU and says nothing about "
                f"them: {each.cuda_problem}"
            )
    return None
