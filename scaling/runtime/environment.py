"""What a result records of its surroundings. It comes from an allow-list, to be safe to send."""

import os
import platform
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from scaling import __version__
from scaling.records.secrets import looks_secret, withheld

_ALLOWED = re.compile(
    r"(NCCL|TORCH_NCCL|GLOO)_\w+|FI_(PROVIDER|EFA_\w+)|(OMP|MKL)_NUM_THREADS"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|TORCH_DIST_USE_NCCL2"
    r"|SLURM_(JOB_ID|JOB_PARTITION|JOB_NODELIST|CPUS_PER_TASK|GPUS_ON_NODE|RESTART_COUNT)"
)


def allowed_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        name: withheld(value)
        for name, value in sorted(variables.items())
        if _ALLOWED.fullmatch(name) and not looks_secret(name)
    }


def environment() -> dict[str, Any]:
    nccl = torch.cuda.nccl.version() if dist.is_nccl_available() else None
    return {
        "scaling": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, nccl)) if nccl else None,
        "variables": allowed_variables(os.environ),
    }
