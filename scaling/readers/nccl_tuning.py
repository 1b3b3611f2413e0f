"""The line that NCCL logs for each collective under NCCL_DEBUG_SUBSYS=TUNING (src/enqueue.cc)."""

import re

_CHOICE = re.compile(r"\d+ Bytes -> Algo (\w+) proto (\w+)")

# Up to 2.23 NCCL gave their numbers.
_ALGORITHMS = ["TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"]
_PROTOCOLS = ["LL", "LL128", "SIMPLE"]


def last_choice(text: str) -> tuple[str, str] | None:
    found = _CHOICE.findall(text)
    if not found:
        return None
    return _named(found[-1][0], _ALGORITHMS), _named(found[-1][1], _PROTOCOLS)


def _named(word: str, names: list[str]) -> str:
    return names[int(word)] if word.isdigit() and int(word) < len(names) else word
