"""What each `precision` does to a training step."""

import torch

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def set_tf32(allowed: bool) -> None:
    """torch's default is a mixture: TF32 in convolutions and not in matrix products."""
    if hasattr(torch.backends, "fp32_precision"):  # from torch 2.9; the two APIs do not mix
        mode = "tf32" if allowed else "ieee"
        torch.backends.cuda.matmul.fp32_precision = mode
        torch.backends.cudnn.conv.fp32_precision = mode  # type: ignore[attr-defined]
    else:
        torch.backends.cuda.matmul.allow_tf32 = allowed
        torch.backends.cudnn.allow_tf32 = allowed


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, _AUTOCAST.get(precision), enabled=precision in _AUTOCAST)


def scaler(device: torch.device, precision: str) -> torch.amp.GradScaler:
    """Only fp16 has so little range that gradients need scaling."""
    return torch.amp.GradScaler(device.type, enabled=precision == "fp16")
