"""Experiment files: settings from the config tree, and a few keys that say what to run."""

from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from scaling.config.overrides import flattened, written
from scaling.errors import UsageError
from scaling.files import shipped

Situation = Literal["several_gpus", "few_gpus", "cluster", "emulated_gpu", "emulated_links"]


class Part(BaseModel):
    """One program over rank counts, fabrics and axes. Any other key is a setting."""

    model_config = ConfigDict(extra="allow")

    program: Literal["train", "allreduce", "collectives", "links", "mig", "roofline"] = "train"
    when: list[Situation] | None = None
    axes: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}

    def overrides(self) -> list[str]:
        return as_overrides(self.model_extra or {})


def as_overrides(tree: dict[str, Any]) -> list[str]:
    return [written(key, value) for key, value in flattened(tree).items()]


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise UsageError(f"{path} should hold settings, one a line, as in `program: train`")
    return tree


def load_experiment(name: str) -> list[Part]:
    """A shipped experiment by its name, or a user's own by its path."""
    known = {path.stem: path for path in sorted(shipped("conf/experiments").glob("*.yaml"))}
    path = known.get(name, Path(name).expanduser())
    if not path.is_file():
        raise UsageError(
            f"experiment={name}: it should be one of {', '.join(known)}, or a YAML file's path"
        )
    shared = read_yaml(path)
    parts = shared.pop("parts", [{}])
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise UsageError(f"{path}: parts should be a list, as in `- program: train`")
    try:
        return [_part(flattened(shared) | flattened(part)) for part in parts]
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _part(flat: dict[str, Any]) -> Part:
    keys = [key for key in flat if key.startswith("axes.")]
    axes = {key.removeprefix("axes."): flat.pop(key) for key in keys}
    return Part.model_validate({"axes": axes} | flat)
