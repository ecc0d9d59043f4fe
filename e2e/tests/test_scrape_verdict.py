"""The scrape benchmark's verdict, on made-up times."""

import pytest

from e2e.bench.scrape import judge, stolen
from e2e.bench.scraper import Span, check_page


def missed(scrape_ms, overlapping_ms, ahead_ms=30, arriving_ms=10):
    scrapes = [Span(second, second + ms / 1000) for second, ms in enumerate(scrape_ms)]
    quiet = [
        Span(each.start + tenth / 10, each.start + tenth / 10 + 0.01)
        for each in scrapes
        for tenth in range(3, 9)
    ]
    overlapping = [Span(each.start, each.start + overlapping_ms / 1000) for each in scrapes]
    ahead, arriving = Span(9, 9 + ahead_ms / 1000), Span(9.01, 9.01 + arriving_ms / 1000)
    rows = judge(scrapes, quiet, [*quiet, *overlapping, arriving], [ahead])
    return {row.what: row.value for row in rows if row.missed}


def test_quick_scrapes_that_delay_nothing_pass():
    assert missed([30, 30, 30], 10) == {}


def test_a_scrape_that_blocks_the_few_prepares_that_it_meets_is_a_miss():
    assert missed([30, 30, 30], 40) == {"Its ratio to never scraped": pytest.approx(4)}


def test_a_scrape_that_delays_only_a_prepare_that_arrives_during_it_is_a_miss():
    assert missed([30, 30, 30], 10, arriving_ms=12) == {
        "Its ratio to never scraped (scrape first)": pytest.approx(1.2)
    }


def test_one_slow_scrape_is_a_miss():
    assert missed([30, 30, 30], 10, ahead_ms=150) == {"Slowest scrape": pytest.approx(150)}
    assert missed([30, 30, 150], 10) == {"Slowest scrape": pytest.approx(150)}


def test_a_verdict_from_few_of_the_scrapes_is_a_miss():
    scrapes, prepares = [Span(second, second + 0.03) for second in range(3)], [Span(0, 0.01)]

    rows = judge(scrapes, prepares, prepares)

    assert {row.what: row.value for row in rows if row.missed} == {"Those that none did": 2}


def test_the_hosts_part_is_of_the_run_alone_and_leaves_out_guest_time():
    before = "cpu  100 0 50 800 10 0 0 40 7 0\ncpu0 1 1 1 1 1 1 1 1 1 1"
    after = "cpu  130 0 60 840 15 0 0 55 27 0\ncpu0 2 2 2 2 2 2 2 2 2 2"

    assert stolen(before, after).value == 15


def test_a_page_whose_counters_are_older_than_the_request_is_refused():
    page = (
        b'aliquot_pod_memory_used_bytes{pod="a"} 1\naliquot_meter_time_seconds{node="n"} 1.7000000005e+09\n'
    )

    check_page(page, 1_700_000_000.4)
    with pytest.raises(AssertionError, match=r"0\.100 s old"):
        check_page(page, 1_700_000_000.6)
