"""What a round amount of training costs, on the GPUs that have a listed price."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from scaling.analysis import cost
from scaling.analysis.cost import Option
from scaling.analysis.grouping import grouped
from scaling.hardware.prices import Prices
from scaling.records.base import Record
from scaling.records.counts import format_count
from scaling.report.figures import style
from scaling.report.sections.base import Section
from scaling.report.text.cost import basis, dollars, hours, settings, table

_AMOUNTS: dict[cost.Unit, int] = {"tokens": 10**10, "samples": 10**8}
_MOST_MODELS, _MOST_CURVES = 2, 6


def section(records: Sequence[Record]) -> Section | None:
    models: dict[str, tuple[str, list[Option]]] = {}
    for unit, amount in _AMOUNTS.items():
        # An emulated GPU trains a toy model that stands for a large one in its efficiency alone.
        found = [
            each
            for each in cost.options(records, amount, unit, Prices())
            if each.price and not (each.device or "").startswith("emulated ")
        ]
        for own in cost.by_model(found):
            models.setdefault(own[0].model, (f"{format_count(amount)} {unit}", own))
    if not models:
        return None
    drawn = [each for each in models.values() if cost.fastest(each[1])][:_MOST_MODELS]
    figures = {}
    if drawn:
        figures["cost"], all_axes = style.panels(len(drawn), height=4.4)
        for axes, (amount_text, own) in zip(all_axes, drawn, strict=True):
            _draw(axes, amount_text, own)
    sentences = [_sentence(*each) for each in drawn]
    if len(drawn) < len(models):
        sentences.append("The tables have the models that are not drawn.")
    return Section(
        "Cost",
        sentences=sentences,
        figures=figures,
        tables=[table(own, text, basis(own)) for text, own in models.values()],
        guide=(
            "Each point is marked with its GPUs: lower is cheaper, and further left is sooner. "
            "With perfect scaling a curve is level. What does not fit in memory is not drawn."
        ),
        commands=[
            "# For your own amount, price and deadline\n"
            "scaling cost PATH --tokens 10B --price 2.50 --deadline 2d"
        ],
    )


def _sentence(amount: str, found: list[Option]) -> str:
    cheapest, fastest = cost.cheapest(found), cost.fastest(found)
    assert cheapest and cheapest.price and fastest
    start = f"{amount} of {cheapest.model}, at prices of {cheapest.price.date}."
    if cheapest == fastest:
        return f"{start} Cheapest and fastest: {_offer(cheapest)}."
    return (
        f"{start} Cheapest: {_offer(cheapest)}. Fastest: {_offer(fastest)}, of which "
        f"{dollars(fastest.lost_usd)} is lost to inefficiency."
    )


def _offer(option: Option) -> str:
    return (
        f"{option.ranks} x {option.device} ({option.origin}) takes {hours(option.hours)} and "
        f"{dollars(option.cost_usd)}"
    )


def _draw(axes: Axes, amount: str, found: list[Option]) -> None:
    fitting = [each for each in found if not each.out_of_memory]
    curves = grouped(fitting, lambda each: (each.workload, each.variant, each.origin))
    for marker, own in zip(style.MARKERS, curves[:_MOST_CURVES], strict=False):
        # At each rank count, the fastest fabric.
        best = [min(same, key=lambda o: o.time_s) for same in grouped(own, lambda o: o.ranks)]
        best.sort(key=lambda each: each.ranks)
        last = best[-1]
        points = [(each.hours, each.cost_usd or 0) for each in best]
        parts = [last.device, settings(last, found), style.label(last.fabric, last.origin)]
        label = style.wrapped(", ".join(filter(None, parts)), 64, 2)
        look = style.line(last.fabric, last.origin)
        axes.plot(*zip(*points, strict=True), marker=marker, label=label, **look)
        for each, point in zip(best, points, strict=True):
            axes.annotate(
                str(each.ranks),
                point,
                xytext=(0, 5),
                textcoords="offset points",
                ha="center",
                size=8,
            )
    axes.margins(x=0.1)
    axes.set(xscale="log", xlabel="hours", ylabel="US dollars", ylim=(0, axes.dataLim.ymax * 1.15))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    style.legend_below(axes)
    origins = " and ".join(dict.fromkeys(each.origin for each in fitting))
    style.set_title(axes, origins, f"{amount} of {found[0].model}")
