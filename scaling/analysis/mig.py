"""What the slices of each card do together."""

from statistics import fmean

from scaling.analysis.grouping import grouped
from scaling.hardware import mig
from scaling.records.mig import Card, Mig


def sum_up_cards(record: Mig) -> None:
    """Slices whose card is not known get no interference: they may share nothing."""
    ran = [each for each in record.tenants if each.card and each.together_samples_per_s]
    names = {}
    for tenant in ran:
        card = mig.locate(tenant.uuid, record.topology or [])[0]
        names[tenant.card] = card.name if card else None
    for sharing in grouped((each for each in ran if not each.whole), lambda each: each.card):
        uuid = sharing[0].card
        total = sum(each.together_samples_per_s or 0 for each in sharing)
        like = [each for each in ran if each.whole and names[each.card] == names[uuid]]
        whole = fmean(each.alone_samples_per_s or 0 for each in like) if like else None
        record.cards.append(
            Card(
                uuid=uuid,
                name=names[uuid],
                ranks=[each.rank for each in sharing],
                samples_per_s=total,
                against_whole=total / whole if whole else None,
            )
        )
        for each in sharing if len(sharing) > 1 else ():
            if each.together_samples_per_s and each.alone_samples_per_s:
                each.interference = 1 - each.together_samples_per_s / each.alone_samples_per_s
