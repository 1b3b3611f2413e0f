"""Ends a run that has gone wrong, with one cause, whatever the main thread is stuck in.

One thread beats through the store, where it may block for ever. The other only keeps time and
waits for signals, and it is the one that ends the process.
"""

import faulthandler
import os
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Protocol

import torch.distributed as dist

from scaling.records.silence import no_word_from
from scaling.runtime.causes import Account, Roll, cause_of
from scaling.runtime.control import store_is_torchruns
from scaling.runtime.heart import ROLL_CALL_S, Heart, Verdict
from scaling.runtime.launch import Launch, host_name, meeting_point
from scaling.runtime.processes import die_in, leave, oom_kills, wake_stopped_ranks
from scaling.runtime.pulse import Pulse

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_BEATS = 8  # in a `timeout`
_LISTEN_S = 1.0  # for the alarm; less than a roll call takes
_INQUEST_S = ROLL_CALL_S + 3
_ENDING_S = 60


class Keeper(Protocol):
    def host_of_first(self) -> str: ...

    def note(self, cause: str) -> None:
        """Leave a cause that a better one may replace."""

    def fail(self, cause: str, agreed: bool, stopped: bool) -> None:
        """The last word. If the ranks have not `agreed` on it, others may be having theirs."""

    def tidy(self) -> None: ...


class Watchdog:
    def __init__(self, launch: Launch, timeout_s: float, pulse: Pulse, keeper: Keeper) -> None:
        """It watches from now on. Only the main thread may make one."""
        self._launch, self._timeout_s, self._pulse, self._keeper = launch, timeout_s, pulse, keeper
        self._beat_s = timeout_s / _BEATS
        self._heart: Heart | None = None
        self._trouble: dict[str, Any] = {}
        self._unanswered_s = 0.0
        self._oom_kills = oom_kills()
        self._last_word = threading.Lock()  # taken for good: by `stop`, or to end the process
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        # A handler runs only when the main thread next runs Python. The pipe is written at once.
        signal.set_wakeup_fd(self._wake)
        heeded = [each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN]  # nohup
        self._handlers = {each: signal.signal(each, self._signalled) for each in heeded}
        os.register_at_fork(after_in_child=self._release_signals)
        threading.Thread(target=self._guard, daemon=True).start()

    def join(self, store: dist.Store) -> None:
        """`store` is a connection of its own: one that the main thread waits on is locked."""
        self._heart = Heart(store, self._launch, host_name(), self._timeout_s)
        threading.Thread(target=self._beat, args=[self._heart], daemon=True).start()

    def fail(self, error: str, echo: bool) -> NoReturn:
        self._raise({"error": error, "echo": echo})
        while True:
            time.sleep(_ENDING_S)

    def stop(self) -> None:
        """It does not return if the run is being ended."""
        self._last_word.acquire()
        self._release_signals()
        self._raise({})

    def _signalled(self, number: int, _: object) -> None:
        self._raise({"signal": signal.Signals(number).name})  # a script may have taken the pipe

    def _release_signals(self) -> None:
        if self._handlers:
            signal.set_wakeup_fd(-1)
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def _raise(self, trouble: dict[str, Any]) -> None:
        self._trouble |= trouble
        os.write(self._wake, b"\0")

    def _beat(self, heart: Heart) -> None:
        every_s, due_s = min(_LISTEN_S, self._beat_s), 0.0
        with suppress(RuntimeError):  # the store has gone
            while not self._last_word.locked() and not heart.alarmed():
                self._unanswered_s = 0
                if due_s >= self._beat_s:
                    if trouble := heart.beat(self._pulse.state(), due_s):
                        return self._raise(trouble)
                    due_s = 0
                time.sleep(_until_next(every_s))
                due_s += every_s
        self._raise({})

    def _guard(self) -> None:
        # Ranks that have the store know more, and get to speak first.
        while self._unanswered_s < self._timeout_s + 2 * self._beat_s + _INQUEST_S:
            die_in(3 * self._timeout_s + _ENDING_S)
            if not select.select([self._woken], [], [], _until_next(self._beat_s))[0]:
                self._unanswered_s += self._beat_s
            elif (number := os.read(self._woken, 1)[0]) == 0:
                break
            elif number in self._handlers:
                self._signalled(number, None)
        if not self._last_word.acquire(blocking=False):
            return faulthandler.cancel_dump_traceback_later()
        die_in(_ENDING_S)
        try:
            self._end()
        except Exception:
            traceback.print_exc()
        finally:
            name = self._trouble.get("signal")
            leave(128 + signal.Signals[name] if name else 1)

    def _end(self) -> None:
        pulse, heart, keeper = self._pulse, self._heart, self._keeper
        account = Account(
            rank=self._launch.rank,
            doing=pulse.doing,
            advice=pulse.advice,
            progress=pulse.progress(),
            place=pulse.place(),
            oom_kill=oom_kills() > self._oom_kills,
            **self._trouble,
        )
        stopped, found = bool(account.signal), list[Verdict]()
        if heart and self._unanswered_s <= self._timeout_s + _LISTEN_S:
            _within(_INQUEST_S, lambda: found.append(heart.inquest(account, keeper.note)))
        if heart and found:
            if found[0].speaker == account.rank:
                keeper.fail(found[0].cause, agreed=True, stopped=stopped)
            _within(_ENDING_S / 2, lambda: heart.leave(found[0], _ENDING_S))
        else:
            time.sleep(min(self._launch.local_rank, 2) / 2)  # so that one a node speaks
            keeper.fail(self._cause_without_store(account), agreed=False, stopped=stopped)
        pulse.halt()  # or, with a rank that wakes, it would finish a point that spans the freeze
        keeper.tidy()
        if self._launch.size > 1:
            wake_stopped_ranks(meeting_point(os.environ, self._launch)[1])

    def _cause_without_store(self, account: Account) -> str:
        launch, host = self._launch, self._keeper.host_of_first()
        holds_it = launch.rank == 0 and not store_is_torchruns()
        if holds_it or (account.error and not account.echo) or (account.signal and not self._heart):
            roll = Roll(size=launch.size, hosts={}, arrived=set(), accounts=[account])
            return cause_of(roll, self._timeout_s, name_absent=False)
        if store_is_torchruns() and launch.rank == launch.local_rank:
            return f"torchrun on {host_name()} died or froze while {account.doing}"
        who = no_word_from([0]) + f" on {host}"
        if not self._heart:
            return f"{who} within timeout={self._timeout_s:g} s: it never arrived, or is cut off"
        return (
            f"{who} while {account.doing}, nor from the store there: it froze or died, or "
            f"{host_name()} lost its link"
        )


def _until_next(period_s: float) -> float:
    """By the wall clock, so that all ranks wake at once: each in its turn would be heard in most
    samples of a large run."""
    return 1.5 * period_s - (time.time() + period_s / 2) % period_s


def _within(seconds: float, call: Callable[[], object]) -> None:
    def attempt() -> None:
        with suppress(RuntimeError):  # the store has gone
            call()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
