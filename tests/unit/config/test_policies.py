"""Resolution of a destination's policy by pattern."""

import pytest

from zbroker.config.policies import PolicyResolver
from zbroker.config.settings import DestinationPolicy, Settings
from zbroker.model.destination import parse_destination

PATTERNS = [">", "a.>", "a.*", "a.b", "a.*.c", "a.b.*", "topic://t.*", "x,topic://y", "temp-queue://>"]


@pytest.mark.parametrize("patterns", [PATTERNS, PATTERNS[::-1]], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("other", ">"),
        ("a", "a.>"),
        ("a.b", "a.b"),
        ("a.z", "a.*"),
        ("a.z.z", "a.>"),
        ("a.b.c", "a.*.c"),
        ("a.*", "a.*"),
        ("a.>", "a.>"),
        ("a.b.>", "a.>"),
        ("*.b", ">"),
        ("topic://y", "x,topic://y"),
        ("a.b,other", "a.b"),
        ("temp-queue://ID:c.1", "temp-queue://>"),
    ],
)
def test_the_most_specific_pattern_applies_in_any_order(patterns, name, expected):
    policies = PolicyResolver(Settings(policies=tuple(DestinationPolicy(destination=pattern) for pattern in patterns)))
    assert policies.get_policy(parse_destination(name)).destination == expected


@pytest.mark.parametrize("name", ["topic://a", "topic://t.>", "temp-topic://a"])
def test_a_destination_that_no_pattern_covers_has_the_default(name):
    policies = PolicyResolver(
        Settings(policies=tuple(DestinationPolicy(pattern, use_cache=False) for pattern in PATTERNS))
    )
    assert policies.get_policy(parse_destination(name)) == DestinationPolicy()
