import pytest
from hypothesis import given
from hypothesis import strategies as st

from scaling.records.units import format_bandwidth, format_size, parse_rate, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [(8, 8), ("1k", 1024), ("8G", 2**33), ("1.5M", 1572864), ("16 MiB", 2**24), (1e9, 10**9)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["8X", "", "-1", "0", "2**20", "K", True, None, float("inf")])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="1K"):
        parse_size(text)


@given(st.integers(1, 2**39))
def test_a_printed_size_reads_back_to_three_digits(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


def test_rates_and_bandwidths_are_decimal():
    assert parse_rate("400mbit") == 4e8
    assert format_bandwidth(480e9) == "480 GB/s"


@given(st.text("0123456789.eE+- kKmMgGiIbB/ts\u00b2", max_size=8) | st.just("9" * 400))
def test_any_text_is_a_positive_amount_or_is_refused(text):
    for parse, example in (parse_size, "1K"), (parse_rate, "400mbit"):
        try:
            assert 0 < parse(text) < float("inf")
        except ValueError as error:
            assert example in str(error)


@given(st.floats(1, 1e14))
def test_a_printed_bandwidth_has_three_digits_at_most(rate):
    number, unit = format_bandwidth(rate).split()
    assert 1 <= float(number) < 1000
    assert float(number) * 1000 ** "BkMGT".index(unit[0]) == pytest.approx(rate, rel=0.006)


def test_what_rounds_up_takes_the_next_unit():
    assert format_bandwidth(999.7e9) == "1 TB/s"
