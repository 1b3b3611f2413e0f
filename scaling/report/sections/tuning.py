"""What each tuning tried, and what it found."""

from collections.abc import Sequence

from scaling.records.base import Record
from scaling.records.tuning import Tuning
from scaling.report.figures import style
from scaling.report.figures.trials import step_times
from scaling.report.sections.base import Section
from scaling.report.text.tuning import sentences_of, table_of, title_of, verdict_of
from scaling.report.text.tuning_lines import lines_to_paste


def section(records: Sequence[Record]) -> Section | None:
    tunings = [each for each in records if isinstance(each, Tuning)]
    if not tunings:
        return None
    drawn = [each for each in tunings if each.default][: style.MOST_PANELS]
    first = tunings[0]
    return Section(
        "Tuning",
        sentences=[" ".join([f"For {title_of(each)}:", *sentences_of(each)]) for each in tunings],
        figures={"tuning": step_times(drawn)} if drawn else {},
        tables=[table_of(each) for each in tunings],
        guide="Each bar is one run, in the order in which they were tried: shorter is faster. A "
        "diamond is what the predictor had expected of it.",
        advice=f"Tuning ({first.origin}): {verdict_of(first)}" if len(tunings) == 1 else "",
        commands=[
            "\n".join([f"# {title_of(each)}".replace("\n", " "), *lines])
            for each in tunings
            if (lines := lines_to_paste(each))
        ],
    )
