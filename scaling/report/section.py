"""What one part of a report holds. The page, the summary and the figure files are made from it."""

from dataclasses import dataclass, field

from matplotlib.figure import Figure

from scaling.report.console import Table


@dataclass(frozen=True)
class Section:
    """All of its text is plain: whoever writes it out does the escaping."""

    title: str
    sentences: list[str] = field(default_factory=list)  # what the data says, a paragraph each
    figures: dict[str, Figure] = field(default_factory=dict)  # by file name, with no suffix
    tables: list[Table] = field(default_factory=list)
    guide: str = ""  # how to read the figures, for someone who has never seen one
    opening: str = ""  # for the top of the page, so it names its origin and stands by itself
    commands: list[str] = field(default_factory=list)  # shown so that they can be copied
