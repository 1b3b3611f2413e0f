"""A report's summary in Markdown, short enough for a ticket."""

import re
from collections.abc import Mapping, Sequence

from scaling.messages import counted
from scaling.report.console import Table, plain
from scaling.report.sections.base import Section

_MOST_ROWS = 12


def summary(about: str, opening: Mapping[str, list[str]], sections: Sequence[Section]) -> str:
    blocks = ["# Scaling report", _text(about)]
    for question, paragraphs in opening.items():
        blocks += [f"**{question}**", "\n".join(f"- {_text(each)}" for each in paragraphs)]
    for section in sections:
        body = [*map(_text, section.sentences)]
        body += [f"![{_text(section.title)}]({name}.png)" for name in section.figures]
        # Indented, since no text can break out of such a block.
        body += ["    " + plain(each).replace("\n", "\n    ") for each in section.commands]
        body += [_table(table) for table in section.tables[:2]]
        body += ["report.html has more tables."] * (len(section.tables) > 2)
        blocks += [f"## {_text(section.title)}", *body]
    return "\n\n".join(blocks) + "\n"


def _table(table: Table) -> str:
    sides = [":--" if at < table.left else "--:" for at in range(len(table.headers))]
    rows = [[_text(cell) for cell in row] for row in [table.headers, *table.rows[:_MOST_ROWS]]]
    lines = [f"| {' | '.join(row)} |" for row in [rows[0], sides, *rows[1:]]]
    more = len(table.rows) - _MOST_ROWS
    notes = [f"report.html has {counted(more, 'more row')}."] * (more > 0) + table.notes[:4]
    blocks = [f"{_text(table.title)}:", "\n".join(lines), _text(" ".join(notes))]
    return "\n\n".join(filter(None, blocks))


def _text(text: str) -> str:
    """On one line, with no markup, link, formula or mention. Plain `code` stays code."""
    line = "; ".join(plain(text).splitlines())
    marks = r"(`[\w .=-]+`)|[\\`*\[\]<>|$&~@#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]"
    return re.sub(marks, lambda found: found[1] or f"\\{found[0]}", line)
