"""Measure how distributed PyTorch training scales. All but the names in __all__ is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scaling.metering.callback import MeterCallback
    from scaling.metering.loop import meter

__version__ = "0.1.0"
__all__ = ["MeterCallback", "__version__", "meter"]

# Loaded on first use: these import torch, and the callback also transformers.
_HOMES = {"meter": "scaling.metering.loop", "MeterCallback": "scaling.metering.callback"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scaling' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
