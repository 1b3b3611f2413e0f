"""Asking NCCL for a fabric, and finding out which one it used."""

from scaling.hardware.fabrics.label import Hop, contradiction, hops, slowest
from scaling.hardware.fabrics.request import lacking, logging_variables, steering

__all__ = ["Hop", "contradiction", "hops", "lacking", "logging_variables", "slowest", "steering"]
