"""Cron expressions select the times that they select in ActiveMQ."""

from datetime import datetime

import pytest

from zbroker.services.cron import get_next_tick_ms


def parse_time_ms(text):
    return int(datetime.fromisoformat(f"2030-{text}").timestamp() * 1000)


TUESDAY_MS = parse_time_ms("01-15 10:07:30")


@pytest.mark.parametrize(
    ("expression", "expected_time"),
    [
        ("0 0 */2 * *", "01-16 00:00"),
        ("0 0 1 */3 *", "03-01 00:00"),
        ("0 1-23/6 * * *", "01-15 12:00"),
        ("9,10,12/4 * * * *", "01-15 10:12"),
        ("0/5 * * * *", "01-15 11:00"),
        ("0 12 * * ?", "01-15 12:00"),
        ("0 12 ? * 5", "01-18 12:00"),
        ("0 12 1-31 * 5", "01-18 12:00"),
        ("0-60 0-24 1-32 * *", "01-15 10:08"),
        ("0 24 * * *", "01-16 00:00"),
        ("1,2, * * * *", "01-15 11:01"),
        # ActiveMQ rejects these, so they have their Unix meaning.
        ("5/15 * * * *", "01-15 10:20"),
        ("0 9 * FEB MON", "02-04 09:00"),
        ("0 9 * * 7", "01-20 09:00"),
        ("0 9 * * 1,7", "01-20 09:00"),
    ],
)
def test_next_tick(expression, expected_time):
    assert get_next_tick_ms(expression, TUESDAY_MS) == parse_time_ms(expected_time)


@pytest.mark.parametrize("expression", ["* *", "61 * * * *", "*/0 * * * *", "* * 0 * *", "* * * 13 *", "9-3 * * * *"])
def test_invalid_expression_is_rejected(expression):
    with pytest.raises(ValueError, match=r"Bad|five fields"):
        get_next_tick_ms(expression, TUESDAY_MS)
