"""Measure how distributed PyTorch training scales. Every module here is internal."""

__version__ = "0.1.0"
__all__ = ["__version__"]
