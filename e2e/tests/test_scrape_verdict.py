"""The scrape benchmark's verdict, on made-up times."""

import pytest

from e2e.bench.scrape import Span, judge


def missed(scrape_ms, overlapping_ms):
    scrapes = [Span(second, second + ms / 1000) for second, ms in enumerate(scrape_ms)]
    quiet = [
        Span(each.start + tenth / 10, each.start + tenth / 10 + 0.01)
        for each in scrapes
        for tenth in range(3, 9)
    ]
    overlapping = [Span(each.start, each.start + overlapping_ms / 1000) for each in scrapes]
    return {row.what: row.value for row in judge(scrapes, quiet, quiet + overlapping) if row.missed}


def test_quick_scrapes_that_delay_nothing_pass():
    assert missed([30, 30, 30], 10) == {}


def test_a_scrape_that_blocks_the_few_prepares_that_it_meets_is_a_miss():
    assert missed([30, 30, 30], 40) == {"Its ratio to never scraped": pytest.approx(4)}


def test_one_slow_scrape_is_a_miss():
    assert missed([30, 30, 150], 10) == {"Slowest scrape": pytest.approx(150)}
