"""Large counts, of parameters or tokens, as people write them."""

import re

_SUFFIXES = " KMBT"


def parse_count(text: str) -> int:
    """From 7B, 20M, 1.5T, 3e9 or 1,000,000."""
    pattern = r"(\d{1,3}(?:,\d{3})+|\d+\.?\d*(?:E\+?\d{1,2})?) ?([KMBT]?)"
    match = re.fullmatch(pattern, text.strip().upper())
    count = match and float(match[1].replace(",", "")) * 1000 ** _SUFFIXES.index(match[2] or " ")
    if not count or not 1 <= count <= 1e18:
        raise ValueError("a count is a number from 1 up, with K, M, B or T if you like: 7B")
    return round(count)


def counts_tokens(unit: str | None) -> bool:
    """Of a table's throughput, such as tokens/s."""
    return (unit or "").lower().startswith(("tok", "word"))


def format_count(count: float) -> str:
    power = sum(count >= 1000**above for above in range(1, len(_SUFFIXES)))
    return f"{count / 1000**power:.4g}{_SUFFIXES[power]}".strip()
