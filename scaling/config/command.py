"""The `command` setting: a user's Python script or module, and its arguments."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from scaling.config.compose import changed
from scaling.config.settings import Settings
from scaling.errors import UsageError


@dataclass(frozen=True)
class Command:
    target: str
    is_module: bool
    arguments: list[str]

    def check_exists(self) -> None:
        if not self.is_module and not Path(self.target).is_file():
            raise UsageError(f"command: there is no file {self.target} in {Path.cwd()}")


def command_of(settings: Settings) -> Command:
    """Refuses the settings of the product's own training, which a script would never see."""
    if settings.emulate.gpu:
        raise UsageError("emulate.gpu cannot pace your own script: use emulate.rate")
    if settings.profile == "nsight":
        raise UsageError("profile=nsight does not reach your script: use profile=torch")
    for key in changed(settings).keys() - {"train.steps", "train.warmup_steps"}:
        if key.partition(".")[0] in ("model", "precision", "strategy", "train", "loader"):
            raise UsageError(f"{key} does not reach your script: give it an argument of its own")
    return parse_command(settings.command)


def parse_command(text: str | None) -> Command:
    """Words are split as a shell would, but no shell sees them, and nothing is expanded."""
    try:
        words = shlex.split(text or "")
    except ValueError as error:
        raise UsageError(f"command={text}: {error}") from None
    if words and Path(words[0]).name.rstrip("0123456789.") == "python":
        words = words[1:]
    if words[:1] == ["-m"] and words[1:]:
        return Command(words[1], True, words[2:])
    if words and words[0].endswith(".py"):
        return Command(words[0], False, words[1:])
    raise UsageError(
        'command should be what one rank runs, as in command="train.py --lr 3e-4" or '
        'command="-m package.train": the study starts the ranks itself'
    )
