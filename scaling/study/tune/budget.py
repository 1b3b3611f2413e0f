"""Takes a tuning's runs through the study's runner, for as long as there is time."""

import time
from statistics import median

from scaling.files import replace_text
from scaling.records.runs import Run
from scaling.study.launchers.base import PlannedRun
from scaling.study.plan import PLAN, Plan
from scaling.study.runner import execute, finished, folder_of


class OutOfTime(Exception):
    pass


class Budget:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._end = self._deadline = time.monotonic() + plan.settings.tune.seconds
        self._took_s: list[float] = []

    def share(self, tunings: int) -> None:
        """Gives the next of so many tunings its part of what is left."""
        now = time.monotonic()
        self._deadline = now + (self._end - now) / tunings

    def take(self, run: PlannedRun, more: int = 0) -> Run:
        """Starts the run only if it, and `more` after it, should end in time.

        A run that was done before costs nothing, so the same search comes back to where it was.
        """
        folder, began = folder_of(self._plan, run), time.monotonic()
        result = finished(folder)
        needed_s = (1 + more) * median(self._took_s) if self._took_s else None
        if result is None and needed_s and began + needed_s > self._deadline:
            raise OutOfTime
        self._plan.runs.append(run)
        replace_text(self._plan.out / PLAN, self._plan.to_json() + "\n")
        if result is None:
            result = execute(run, folder)
            self._took_s.append(time.monotonic() - began)
        return result
