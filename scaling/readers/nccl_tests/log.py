"""nccl-tests' text, with or without NCCL's debug lines.

Anything may stand before a line. A row is printed in three pieces as it is measured, so debug
lines can come between them, glued to the last cell.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from scaling.readers import nccl_log
from scaling.readers.nccl_tests.ops import PROGRAM
from scaling.readers.nccl_tests.printed import MOST_ROWS, Printed, records_of
from scaling.readers.nccl_tests.rows import CELL, START, TYPE, row_of
from scaling.readers.text import TIMESTAMP
from scaling.records.base import Record

_MORE_CELLS = re.compile(rf"(?:(?:^|\s+){CELL}){{4,}}\s*$")
_DAMAGED_ROW = re.compile(rf"\s(?:{TYPE})\s.*\d\.\d\d\s|(?:\s\d+\.\d\d\s.*){{2}}")
_CUT_ROW = re.compile(r"\s*+\d++\s++\d++\s*$")
_NCCLS = re.compile("NCCL (?:WARN|version)|Watchdog caught")
_ALONE = re.compile(r"[^ :]*:")
_BANNER = re.compile(r"nThread \d+ nGpus \d+")
_TAG = re.compile(r"\[\d+(?:,\d+)?\](?:<std(?:out|err)>:)?")  # mpirun may tag each piece of a row
_DEBUG = re.compile(r":\d+:\d+ \[-?\d+\] ")
_RANK = re.compile(
    r"Rank\s+(\d+)(?:\s+Group\s+(\d+))?\s+Pid\s+\d+\s+on\s+(\S+)\s+device\s+(\d+)\s+\[\S+\]\s*(.*)"
)
_COLUMNS = re.compile(r"size\s+count\s+type\s.*busbw.*")
_FOOTER = re.compile(r"Out of bounds values\s*:\s*(\d+)")
_FAILURE = re.compile(r"(?:[\w.-]+: )?Test (?:(?:NCCL|CUDA) failure|timeout).*|# error: .*")
_COMMAND = re.compile(r"_perf\w*\s+-")
_OPTIONS = {"graph": "graph", "agg iters": "aggregated", "unalign": "unalign"}

# Any of these shows that a text is for this reader.
MARKS = [
    r"\] (?:\S+ )?NCCL (?:INFO|WARN)",
    r"NCCL (?:version \d|INFO (?:NET/|Channel|Using network))",
    r"nThread \d+ nGpus",
    r"algbw\s+busbw\s+(?:#wrong|error)",
    r"Collective test starting",
    r"(?:float|double|half|bfloat16) +(?:sum|none) +(?:-?\d+ +)?[\d.]+ +\d+\.\d\d +\d+\.\d\d ",
]


def read(lines: Iterable[str], source: str) -> Iterator[Record]:
    """A record for each run as it ends, and at last one for all the debug lines."""
    reader = _Reader()
    for number, line in enumerate(lines, 1):
        reader.feed(number, line)
        if reader.ready:
            yield from reader.ready
            reader.ready = []
    reader.finish()
    yield from reader.ready


class _Reader:
    def __init__(self) -> None:
        self.ready: list[Record] = []
        self._run = Printed()
        self._begun = self._ended_one = False
        self._program: str | None = None  # the next run's, from its banner or a command line
        self._hosts: set[str] = set()
        self._row: tuple[int, re.Match[str], list[str]] | None = None
        self._whole_log: nccl_log.Reader | None = None
        self._own_log: nccl_log.Reader | None = None  # joins the whole when its run ends

    def feed(self, number: int, line: str) -> None:
        if "NCCL " in line or "Watchdog caught" in line:
            line = self._without_debug(line)
        if not line or line.isspace():
            return
        if "]" in line:
            line = _TAG.sub(" ", line)
        if "#" in line or "Test " in line or "_perf" in line or "Pid" in line or "nGpus" in line:
            self._comment(line)
        if start := START.search(line):
            self._end_row()
            if self._run.failed_checks is not None and self._run.copies <= 1:
                self._begin()
            self._begun, self._row = True, (number, start, start[5].split())
        elif self._row and len(self._row[2]) < 8 and (more := _MORE_CELLS.search(_undated(line))):
            self._row[2].extend(more[0].split())
        elif "size" in line and (columns := _COLUMNS.search(line)):
            if (self._row or self._run.rows) and self._run.copies <= 1:
                self._begin()
            self._begun, self._run.columns = True, columns[0].split()
        elif self._begun and self._run.failed_checks is None and _like_a_row(line):
            self._run.unreadable.append(number)

    def finish(self) -> None:
        self._end_run()
        if self._whole_log:
            self.ready.append(self._whole_log.record())

    def _without_debug(self, line: str) -> str:
        """Hands NCCL's message on, and returns what of the line is nccl-tests' own."""
        if "NCCL INFO" not in line and not _NCCLS.search(line):
            return line
        alone = "  " not in line and _ALONE.match(line)  # no part of a row is on this line
        if alone and " opCount " in line:
            return ""  # printed for every call, and so most of a large log
        self._whole_log = self._whole_log or nccl_log.Reader()
        if self._begun:
            self._own_log = self._own_log or nccl_log.Reader()
        (self._own_log or self._whole_log).feed(line)
        if alone:
            return ""
        mark = _DEBUG.search(line)
        if mark is None or ("    " in line and START.search(line, mark.end())):
            return line.partition("NCCL version")[0]
        before, _, glued = line[: mark.start()].rpartition(" ")
        # A container's name may begin with digits, so only its name shows where a cell ends.
        if hosts := [host for host in self._hosts if glued.endswith(host)] if before else []:
            return f"{before} {glued.removesuffix(max(hosts, key=len))}"
        cell = re.match(r"-?\d+(?:e[+-]\d+)?|N/A", glued)
        return f"{before} {cell[0] if cell else ''}"

    def _comment(self, line: str) -> None:
        run = self._run
        if "nThread" in line and _BANNER.search(line):
            # Separate copies that start together each print this before any names its device.
            if run.ranks or run.columns or run.error or self._row or not self._begun:
                self._begin()
            self._note_options(line)
        elif "Pid" in line and (rank := _RANK.search(line)):
            if run.failed_checks is not None:
                self._begin()
            self._begun = True
            self._run.add_rank(
                int(rank[1]), int(rank[2] or 0), rank[3], int(rank[4]), rank[5].strip()
            )
            self._hosts.add(rank[3])
        elif footer := _FOOTER.search(line):
            self._end_row()
            self._run.failed_checks = (run.failed_checks or 0) + int(footer[1])
        elif ("Test " in line or "error: " in line) and (failure := _FAILURE.search(line)):
            run.error = run.error or failure[0].removeprefix("# error: ").strip()
        elif "Blocking Enabled" in line:
            run.options["blocking"] = 1
        elif "concluded" in line:
            run.program, self._program = line, None
        elif ("starting" in line or _COMMAND.search(line)) and len(
            names := set(PROGRAM.findall(line))
        ) == 1:
            self._program = f"{names.pop()}_perf"

    def _note_options(self, line: str) -> None:
        for printed, name in _OPTIONS.items():
            found = re.search(rf"{printed}: (\d+)", line)
            if found and int(found[1]) != (name == "aggregated"):
                self._run.options[name] = int(found[1])
        calls = re.search(r"\d iters: (\d+)", line)
        self._run.calls = int(calls[1]) if calls else None

    def _begin(self) -> None:
        program, self._program = self._program, None
        self._end_run()
        self._run, self._begun = Printed(program), True

    def _end_run(self) -> None:
        self._end_row()
        if self._begun:
            self._hand_on()
            self._ended_one = True
        if self._whole_log and self._own_log:
            self._whole_log.add(self._own_log)
        self._own_log = None

    def _hand_on(self) -> None:
        run = self._run
        run.program = run.program or (None if self._ended_one else self._program)
        run.log = self._own_log.record() if self._own_log else None
        self.ready += records_of(run)

    def _end_row(self) -> None:
        if not self._row:
            return
        (number, start, cells), run, self._row = self._row, self._run, None
        if not (row := row_of(start, cells, run.columns)):
            run.unreadable.append(number)
            return
        if len(run.rows) == MOST_ROWS and run.copies <= 1:
            run.continued = True
            self._hand_on()
            self._run = replace(run, rows=[], unreadable=[], part=run.part + 1, continued=False)
        self._run.rows.append(row)


def _like_a_row(line: str) -> bool:
    return bool(_CUT_ROW.match(line) or ("." in line and _DAMAGED_ROW.search(line)))


def _undated(text: str) -> str:
    return TIMESTAMP.sub("", text) if ":" in text else text
