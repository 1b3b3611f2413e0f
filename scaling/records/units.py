"""Sizes are powers of 1024, as in nccl-tests; rates and bandwidths are powers of 1000."""

import re

_NUMBER = r"(\d{1,20}(?:\.\d*)?(?:e\+?\d{1,2})?|\.\d+)"


def parse_size(value: str | float) -> int:
    """Bytes from 8, "1K", "1.5 MiB" or 1e9."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmg])i?)?b?", str(value).strip().lower())
    size = int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")) if match else 0
    if size < 1:
        raise ValueError("a size is a number of bytes with K, M or G if you like: 8, 1K, 8G")
    return size


def parse_rate(value: str) -> float:
    """Bits a second from "400mbit", as tc writes it."""
    match = re.fullmatch(_NUMBER + r"\s*([kmg])bit(?:/s)?", str(value).strip().lower())
    if not match or not float(match[1]):
        raise ValueError("a rate is a number with kbit, mbit or gbit: 400mbit")
    return float(match[1]) * 1000 ** " kmg".index(match[2])


def format_size(size_bytes: float) -> str:
    return _scaled(size_bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def format_rate(bits_per_s: float) -> str:
    return _scaled(bits_per_s, 1000, ["bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"])


def format_bandwidth(bytes_per_s: float) -> str:
    return _scaled(bytes_per_s, 1000, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])


def format_flops(flops_per_s: float) -> str:
    return _scaled(flops_per_s / 1e6, 1000, ["MFLOP/s", "GFLOP/s", "TFLOP/s"])


def format_time(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ["us", "ms", "s"])


def _scaled(value: float, base: int, units: list[str]) -> str:
    # From 999.5 on, three digits would say 1000.
    power = sum(value >= (base - 0.5) * base**below for below in range(len(units) - 1))
    return f"{float(f'{value / base**power:.3g}'):g} {units[power]}"
