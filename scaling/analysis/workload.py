"""A run's workload: all that must match for two runs to share a curve, as one line of text."""

from collections.abc import Iterable

from scaling.config.compose import changed
from scaling.config.settings import Settings

# Settings that change the speed, and are named only when they are not the default.
_LINKS = ("emulate.rate", "emulate.node_rate", "emulate.network", "emulate.nics")
_EVERY_RUN = ("threads", "placement", "nccl.", *_LINKS)
_COLLECTIVE = ("reduction", "root", "mode", "group")
_TRAINING = (
    *("model.", "loader.", "profile", "emulate.mfu"),
    *("train.accumulation", "train.bucket_mb", "train.compression", "train.shard_ranks"),
    *("train.checkpointing", "train.compile", "train.channels_last"),
)


def collective_workload(settings: Settings, devices: Iterable[str | None]) -> str:
    what = f"{settings.op} {settings.dtype}"
    return _line(what, settings, devices, _EVERY_RUN + _COLLECTIVE)


def links_workload(settings: Settings, devices: Iterable[str | None]) -> str:
    return _line("links", settings, devices, (*_EVERY_RUN, "links."))


def roofline_workload(settings: Settings, devices: Iterable[str | None]) -> str:
    return _line("roofline", settings, devices, ("placement",))


def script_workload(settings: Settings, devices: Iterable[str | None]) -> str:
    """The batch is added once the script has stated it."""
    return _line(settings.command or "", settings, devices, _EVERY_RUN)


def train_workload(settings: Settings, precision: str, devices: Iterable[str | None]) -> str:
    train = settings.train
    batch = (
        f"global batch {train.global_batch_size}"
        if train.global_batch_size
        else f"batch {train.batch_size} a rank"
    )
    what = f"{settings.model.name} {precision} {settings.strategy}, {batch}"
    return _line(what, settings, devices, _EVERY_RUN + _TRAINING)


def _line(
    what: str, settings: Settings, devices: Iterable[str | None], keys: tuple[str, ...]
) -> str:
    where = " + ".join(sorted({name or "an unknown device" for name in devices}))
    unusual = [f"{key}={value}" for key, value in changed(settings).items() if _among(key, keys)]
    return ", ".join([what, *unusual, f"on {where}"])


def _among(key: str, keys: tuple[str, ...]) -> bool:
    return key in keys or f"{key.partition('.')[0]}." in keys
