"""Which node of the job this is, read from the scheduler's variables."""

from collections.abc import Mapping
from dataclasses import dataclass

from scaling.errors import UsageError
from scaling.runtime.launch import Launch, meeting_point


@dataclass(frozen=True)
class Place:
    index: int = 0
    nodes: int = 1
    address: str = "127.0.0.1"  # node 0's
    port: int = 29500
    slurm_job: str | None = None


def locate(variables: Mapping[str, str]) -> Place:
    if "SLURM_STEP_NUM_NODES" in variables:
        index, nodes = int(variables["SLURM_NODEID"]), int(variables["SLURM_STEP_NUM_NODES"])
        job = variables["SLURM_JOB_ID"]
        if nodes == 1:
            return Place(slurm_job=job)
        return Place(index, nodes, *meeting_point(variables, Launch()), job)
    # torchrun's own variables, which Kubeflow sets too.
    try:
        index, nodes = int(variables.get("PET_NODE_RANK", 0)), int(variables.get("PET_NNODES", 1))
        port = int(variables.get("PET_MASTER_PORT", Place.port))
    except ValueError as error:
        raise UsageError(f"PET_NNODES, PET_NODE_RANK or PET_MASTER_PORT: {error}") from None
    if not 0 <= index < nodes:
        raise UsageError(
            f"this is node {index}, but PET_NNODES={nodes}: make it equal the Job's completions"
        )
    if nodes == 1:
        return Place()
    if "PET_MASTER_ADDR" not in variables:
        raise UsageError("several nodes need node 0's address in PET_MASTER_ADDR")
    return Place(index, nodes, variables["PET_MASTER_ADDR"], port)
