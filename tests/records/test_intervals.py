import random

import pytest

from scaling.records.intervals import ratio_interval, relative_half_width


def test_half_width_against_a_table_of_t():
    assert relative_half_width([9, 10, 11]) == pytest.approx(4.303 / 3**0.5 / 10, rel=1e-3)
    assert relative_half_width([10]) is None


def test_the_interval_of_a_ratio_holds_the_truth_19_times_in_20():
    draw, held = random.Random(0).gauss, 0
    for _ in range(2000):
        low, high = ratio_interval([draw(150, 9) for _ in "abc"], [draw(100, 3) for _ in "abc"])
        held += low <= 1.5 <= high
    assert 0.93 < held / 2000 < 0.98
