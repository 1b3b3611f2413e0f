"""Overrides as text: reading what users type, and writing what runs are started with."""

import json
from collections.abc import Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from scaling.errors import UsageError

# Paths and commands need no quoting, whatever Hydra's grammar makes of their characters.
_PATHS = ("out", "experiment", "command", "kubernetes.overlay")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def written(key: str, value: Any) -> str:
    """The override that sets `key` to exactly `value`."""
    return f"{key}={_literal(value)}"


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_literal(each)}' for key, each in value.items())}}}"
    return json.dumps(value, default=str)


def parsed(override: str) -> Override:
    key, equals, value = override.partition("=")
    if not equals:
        raise UsageError(f"{override} is not an override: write key=value, as in sizes.max=1G")
    if key in _PATHS and value != "null" and not value.startswith(("'", '"')):
        override = written(key, value)
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        raise UsageError(
            f"cannot read {override}: put a value with special characters in quotes that reach "
            f"the program, as in \"{key}='...'\""
        ) from None


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
