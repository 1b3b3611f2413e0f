"""Overrides in, typed settings out.

Hydra's compose API is used, not @hydra.main: that would give each rank a working folder and a
log of its own.
"""

import difflib
import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from scaling.config.overrides import flattened, key_of, parsed, written
from scaling.config.settings import Settings
from scaling.errors import UsageError
from scaling.files import shipped
from scaling.records.secrets import keys_in, looks_secret

_GROUPS = ("model", "device")
_HYDRA = threading.Lock()  # its state is global, and the watchdog's thread composes too


def load_settings(overrides: Sequence[str]) -> Settings:
    """Of two overrides with one key, the later wins."""
    model = tuple(_checked(each) for each in overrides if key_of(each) == "model")[-1:]
    latest = {key_of(each): _checked(each, model) for each in overrides}
    tree = _tree(tuple(latest.values()))
    _refuse_keys(latest, tree)
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        parts = [part for part in first["loc"] if isinstance(part, str)]
        # Within a model, pydantic names the family before the field.
        key = ".".join(parts[:1] + parts[2:] if parts[:1] == ["model"] else parts)
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        given = key if isinstance(first["input"], dict) else f"{key}={first['input']}"
        hint = f", as in {key}=[{first['input']}]" if first["type"] == "list_type" else ""
        raise UsageError(f"{given}: {reason}{hint}") from None


def _refuse_keys(overrides: dict[str, str], tree: dict[str, Any]) -> None:
    """A shell puts a key into a command, and Hydra's ${oc.env:NAME} into any setting."""
    for key, value in flattened(tree).items():
        open_to_keys = key == "command" or "${" in overrides.get(key, "")
        if open_to_keys and (names := keys_in(str(value))):
            raise UsageError(
                f"{key} holds the value of {names[0]}, which would be saved in the result: "
                "leave it in the environment, where a script can read it"
            )


def changed(settings: Settings) -> dict[str, Any]:
    """The settings that differ from the defaults for this device and model."""
    defaults = load_settings([f"device={settings.device}", written("model", settings.model.name)])
    before = flattened(defaults.model_dump())
    after = flattened(settings.model_dump())
    return {key: value for key, value in after.items() if before.get(key) != value}


def _defaults(model: tuple[str, ...] = ()) -> dict[str, Any]:
    """Every key that an override may have. Those under `model` depend on the model."""
    flat = flattened(_tree(model))
    return {key.removesuffix(".name"): flat[key] for key in flat if key != "model.family"}


def _checked(text: str, model: tuple[str, ...] = ()) -> str:
    override, key = parsed(text), key_of(text)
    known = list(_defaults(model if key.startswith("model.") else ()))
    if key.startswith("nccl"):
        if not re.fullmatch(r"nccl\.(TORCH_)?NCCL_[A-Z0-9_]+", key):
            raise UsageError(f"{key}: give the variable's whole name, as in nccl.NCCL_ALGO=Ring")
        if looks_secret(key):
            raise UsageError(f"{key} would be saved in the result: export the variable instead")
    elif key not in known:
        if model and key.startswith("model."):
            own = ", ".join(each for each in known if each.startswith("model.")) or "none"
            raise UsageError(f"{model[0]} has no setting '{key}': it has {own}")
        near = [each for each in known if each.startswith(f"{key}.") or each.endswith(f".{key}")]
        near = near or difflib.get_close_matches(key, known, n=1)
        hint = f"did you mean {' or '.join(near)}?" if near else "--help lists the settings."
        raise UsageError(f"there is no setting '{key}': {hint}")
    if override.is_sweep_override():
        raise UsageError(
            f"{text} gives several values, and a run takes one: `scaling study` runs each"
        )
    if key in _GROUPS:
        choices = sorted(path.stem for path in shipped(f"conf/{key}").glob("*.yaml"))
        if override.value() not in choices and not _is_own_model(f"{key}={override.value()}"):
            other = ", or a function of your own as in my_model.py:build" * (key == "model")
            raise UsageError(f"{text}: it should be one of {', '.join(choices)}{other}")
        return f"{key}={override.value()}"
    return f"++{str(override.input_line).lstrip('+')}"


def _is_own_model(override: str) -> bool:
    return key_of(override) == "model" and ":" in override


@cache
def _tree(overrides: tuple[str, ...]) -> Any:
    if own := next(filter(_is_own_model, overrides), None):  # it has no file for Hydra to find
        rest = _tree(tuple(each for each in overrides if each != own))
        return rest | {"model": {"name": own.removeprefix("model="), "family": "own"}}
    try:
        with _HYDRA, initialize_config_dir(str(shipped("conf")), version_base="1.3"):
            return OmegaConf.to_container(compose("config", list(overrides)), resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(str(error).splitlines()[0]) from None


def settings_help() -> str:
    lines = [f"  {written(key, value)}" for key, value in _defaults().items()]
    lines.append("  nccl.NCCL_...=VALUE, for any of NCCL's variables")
    return "\n".join(["Settings, with their defaults on a CPU:", *lines])
