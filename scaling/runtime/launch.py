"""Who this process is, read from the variables of torchrun, srun or mpirun."""

import os
import re
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from scaling.errors import UsageError

# Rank, world size and local rank. torchrun comes first because srun may have started it, and
# Slurm last because mpirun starts its own daemons with srun.
_VARIABLES = [
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
]


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def host_name() -> str:
    """A pod's own host name says nothing of the machine that it is on."""
    return os.environ.get("SCALING_NODE_NAME") or socket.gethostname()


def identify(variables: Mapping[str, str]) -> Launch:
    for names in _VARIABLES:
        if all(name in variables for name in names):
            return Launch(*(int(variables[name]) for name in names))
    if "RANK" in variables and "WORLD_SIZE" in variables:  # operators that start a rank a pod
        return Launch(int(variables["RANK"]), int(variables["WORLD_SIZE"]))
    return Launch()


def meeting_point(variables: Mapping[str, str], launch: Launch) -> tuple[str, int]:
    """The address and port of the store through which ranks find each other."""
    job = "".join(
        variables.get(name, "")
        for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
    )
    # Below the ephemeral range, and different for jobs that share a node.
    port = int(variables.get("MASTER_PORT") or 20000 + zlib.crc32(job.encode()) % 10000)
    if address := variables.get("MASTER_ADDR"):
        return address, port
    local_size = variables.get("OMPI_COMM_WORLD_LOCAL_SIZE") or variables.get("MPI_LOCALNRANKS")
    if local_size == str(launch.size):
        return "127.0.0.1", port
    if local_size is None and (nodes := variables.get("SLURM_STEP_NODELIST")):
        return _first_host(nodes), port
    raise UsageError(
        "ranks on several nodes need rank 0's address in MASTER_ADDR: "
        "for example, mpirun -x MASTER_ADDR=$(hostname)"
    )


def _first_host(nodes: str) -> str:
    """gpu07 from "gpu[07-09,12],big1". A container has no scontrol to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
