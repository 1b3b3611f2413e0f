"""nccl-tests' text, with or without NCCL's debug lines.

Anything may stand before a line. A row is printed in three pieces as it is measured, so debug
lines can come between them, glued to the last cell.
"""

import re
from collections.abc import Iterable

from scaling.readers import nccl_log
from scaling.readers.nccl_tests.ops import DTYPES, PROGRAM, Row
from scaling.readers.nccl_tests.printed import Printed, records_of
from scaling.readers.text import TIMESTAMP
from scaling.records.base import Record

_TYPE = "|".join(DTYPES)
_CELL = r"(?:-?\d+(?:\.\d+)?(?:e[+-]\d+)?|N/A|-?nan|inf)"
_HEAD = re.compile(
    rf"(?<![\w.])(\d+)\s+(\d+)\s+({_TYPE})\b(?:\s+(sum|prod|max|min|avg|mulsum|none))?"
)
_MORE_CELLS = re.compile(rf"(?:(?:^|\s+){_CELL}){{4,}}\s*$")
_CELLS = re.compile(rf"(?:\s+{_CELL}(?!\S))*")
_LIKE_A_ROW = re.compile(rf"\s(?:{_TYPE})\s.*\d\.\d\d\s|(?:\s\d+\.\d\d\s.*){{2}}|^\s*\d+\s+\d+\s*$")
_NCCLS = re.compile("NCCL (?:WARN|version)|Watchdog caught")
_ALONE = re.compile(r"[^ :]*:")
_START = re.compile(r"nThread \d+ nGpus \d+")
_TAG = re.compile(r"\[\d+(?:,\d+)?\](?:<std(?:out|err)>:)?")  # mpirun may tag each piece of a row
_DEBUG = re.compile(r":\d+:\d+ \[-?\d+\] ")
_RANK = re.compile(
    r"Rank\s+(\d+)(?:\s+Group\s+(\d+))?\s+Pid\s+\d+\s+on\s+(\S+)\s+device\s+(\d+)\s+\[\S+\]\s*(.*)"
)
_COLUMNS = re.compile(r"size\s+count\s+type\s.*busbw.*")
_FOOTER = re.compile(r"Out of bounds values\s*:\s*(\d+)")
_FAILURE = re.compile(r"(?:[\w.-]+: )?Test (?:(?:NCCL|CUDA) failure|timeout).*|# error: .*")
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


def read(lines: Iterable[str], source: str) -> list[Record]:
    """A record for each run, and one for all the debug lines."""
    reader = _Reader()
    for number, line in enumerate(lines, 1):
        reader.feed(number, line)
    return reader.finish()


class _Reader:
    def __init__(self) -> None:
        self._records: list[Record] = []
        self._run = Printed()
        self._begun = False
        self._program: str | None = None  # the next run's, from its banner or a command line
        self._hosts: set[str] = set()
        self._row: tuple[int, re.Match[str], list[str]] | None = None
        self._whole_log: nccl_log.Reader | None = None
        self._own_log: nccl_log.Reader | None = None

    def feed(self, number: int, line: str) -> None:
        if "NCCL " in line or "Watchdog caught" in line:
            line = self._without_debug(line)
        if not line or line.isspace():
            return
        if "]" in line:
            line = _TAG.sub(" ", line)
        if "#" in line or "Test " in line or "_perf" in line or "Pid" in line or "nGpus" in line:
            self._comment(line)
        if head := _HEAD.search(line):
            self._end_row()
            if self._run.failed_checks is not None and self._run.copies <= 1:
                self._begin()
            self._begun, self._row = True, (number, head, _cells(line[head.end() :]))
        elif self._row and len(self._row[2]) < 8 and (more := _MORE_CELLS.search(_undated(line))):
            self._row[2].extend(more[0].split())
        elif "size" in line and (columns := _COLUMNS.search(line)):
            if (self._row or self._run.rows) and self._run.copies <= 1:
                self._begin()
            self._begun, self._run.columns = True, columns[0].split()
        elif self._begun and self._run.failed_checks is None and _LIKE_A_ROW.search(line):
            self._run.unreadable.append(number)

    def finish(self) -> list[Record]:
        self._end_run()
        return self._records + ([self._whole_log.record()] if self._whole_log else [])

    def _without_debug(self, line: str) -> str:
        """Hands NCCL's message on, and returns what of the line is nccl-tests' own."""
        if "NCCL INFO" not in line and not _NCCLS.search(line):
            return line
        alone = "  " not in line and _ALONE.match(line)  # no part of a row is on this line
        if alone and " opCount " in line:
            return ""  # printed for every call, and so most of a large log
        self._whole_log = self._whole_log or nccl_log.Reader()
        self._whole_log.feed(line)
        if self._begun:
            self._own_log = self._own_log or nccl_log.Reader()
            self._own_log.feed(line)
        if alone:
            return ""
        mark = _DEBUG.search(line)
        if mark is None or ("    " in line and _HEAD.search(line, mark.end())):
            return line.partition("NCCL version")[0]
        before, _, glued = line[: mark.start()].rpartition(" ")
        # A container's name may begin with digits, so only its name shows where a cell ends.
        if hosts := [host for host in self._hosts if glued.endswith(host)] if before else []:
            return f"{before} {glued.removesuffix(max(hosts, key=len))}"
        cell = re.match(r"-?\d+(?:e[+-]\d+)?|N/A", glued)
        return f"{before} {cell[0] if cell else ''}"

    def _comment(self, line: str) -> None:
        run = self._run
        if _START.search(line):
            # Separate copies that start together each print this before any names its device.
            if run.ranks or run.columns or run.error or self._row or not self._begun:
                self._begin()
            self._note_options(line)
        elif rank := _RANK.search(line):
            if run.failed_checks is not None:
                self._begin()
            self._begun = True
            self._run.add_rank(
                int(rank[1]), int(rank[2] or 0), rank[3], int(rank[4]), rank[5].strip()
            )
            self._hosts.add(rank[3])
        elif footer := _FOOTER.search(line):
            self._end_row()
            run.failed_checks = (run.failed_checks or 0) + int(footer[1])
        elif failure := _FAILURE.search(line):
            run.error = run.error or failure[0].removeprefix("# error: ").strip()
        elif "Blocking Enabled" in line:
            run.options["blocking"] = 1
        elif "concluded" in line:
            run.program, self._program = line, None
        elif len(names := set(PROGRAM.findall(line))) == 1 and (
            "starting" in line or re.search(r"_perf\w*\s+-", line)
        ):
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
        self._run, self._begun, self._own_log = Printed(program), True, None

    def _end_run(self) -> None:
        self._end_row()
        if self._begun:
            self._run.program = self._run.program or (None if self._records else self._program)
            self._run.log = self._own_log.record() if self._own_log else None
            self._records += records_of(self._run)

    def _end_row(self) -> None:
        if self._row:
            number, head, cells = self._row
            if row := _row(head, cells, self._run.columns):
                self._run.rows.append(row)
            else:
                self._run.unreadable.append(number)
        self._row = None


def _undated(text: str) -> str:
    return TIMESTAMP.sub("", text) if ":" in text else text


def _cells(text: str) -> list[str]:
    """As far as they go: another program's line may be glued on."""
    found = _CELLS.match(text)
    return found[0].split() if found else []


def _row(head: re.Match[str], cells: list[str], columns: list[str]) -> Row | None:
    rooted = "root" in columns if columns else len(cells) % 4 == 1
    root, cells = (cells[0], cells[1:]) if rooted and cells else ("-1", cells)
    if len(cells) < 4 or not root.lstrip("-").isdigit():
        return None
    if not all(cell[0].isdigit() for cell in cells[:3]):
        return None
    size, time_s, algbw = int(head[1]), float(cells[0]) / 1e6, float(cells[1]) * 1e9
    if "cputime" in columns:  # the time to enqueue; the bandwidth still tells the real one
        time_s = size / algbw if algbw else 0
    elif algbw >= 1e8 and not size / 3 < algbw * time_s < size * 3:
        return None  # the cells are not this row's, or the time is not in microseconds
    second = 11 if "i_min" in columns or len(cells) >= 16 else 7
    verdicts = [cells[3], *cells[second : second + 1]]
    counts = "error" not in columns and not any(re.search(r"^0e|e-", each) for each in verdicts)
    wrong = [int(float(each)) if counts and each[0].isdigit() else None for each in verdicts]
    return Row(
        size=size,
        count=int(head[2]),
        dtype=head[3],
        reduction=None if head[4] == "none" else head[4],
        root=int(root) if int(root) >= 0 else None,
        time_s=time_s or None,
        algbw=algbw,
        busbw=float(cells[2]) * 1e9,
        wrong=wrong[0],
        wrong_in_place=wrong[1] if wrong[1:] else None,
        checked=verdicts[0] != "N/A",
        checked_in_place=verdicts[1] != "N/A" if verdicts[1:] else None,
    )
