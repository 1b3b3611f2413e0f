"""What each tuning tried, and what it found."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scaling.records.base import Record
from scaling.records.tuning import Tuning
from scaling.report.figures import style
from scaling.report.sections.base import Section
from scaling.report.text.tuning import sentences_of, spoken, table_of, title_of, verdict_of
from scaling.report.text.tuning_lines import lines_to_paste


def section(records: Sequence[Record]) -> Section | None:
    tunings = [each for each in records if isinstance(each, Tuning)]
    if not tunings:
        return None
    drawn = [each for each in tunings if each.default][: style.MOST_PANELS]
    first = tunings[0]
    return Section(
        "Tuning",
        sentences=[f"{title_of(each)}: {' '.join(sentences_of(each))}" for each in tunings],
        figures={"tuning": _figure(drawn)} if drawn else {},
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


def _figure(tunings: Sequence[Tuning]) -> Figure:
    figure, all_axes = style.panels(len(tunings))
    for axes, record in zip(all_axes, tunings, strict=True):
        _draw(axes, record)
    return figure


def _draw(axes: Axes, record: Tuning) -> None:
    trials, colour = record.trials, style.line(record.fabric, record.origin)["color"]
    for row, trial in enumerate(trials):
        if trial.step_time_s:
            chosen = trial == record.chosen()
            shade, label = (1, "chosen") if chosen else (0.35, None)
            axes.barh(row, trial.step_time_s, 0.6, color=colour, alpha=shade, label=label)
        else:
            axes.text(0, row, " out of memory" if trial.out_of_memory else " failed", va="center")
    predicted = {row: at for row, each in enumerate(trials) if (at := each.predicted_step_time_s)}
    if predicted:
        axes.plot([*predicted.values()], [*predicted], "kD", mfc="white", label="predicted")
    names = [spoken(record.changes(each)).replace("train.", "") for each in trials]
    axes.set_yticks(range(len(trials)), [textwrap.fill(name, 30) for name in names], fontsize=8)
    axes.set(xlabel="time of a step", ylim=(len(trials) + 0.2, -0.5))
    axes.xaxis.set_major_formatter(style.unit("s"))
    axes.locator_params(axis="x", nbins=4)
    axes.grid(False, axis="y")
    axes.legend(loc="lower left", ncols=2)
    style.set_title(axes, record.origin, title_of(record), width=40)
