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
