"""Intersection of wildcard patterns."""

from hypothesis import given, settings
from hypothesis import strategies as st

from zbroker.model.destination import parse_destination
from zbroker.model.wildcards import intersect_patterns, matches_pattern


def dotted_names(elements):
    return st.lists(st.sampled_from(elements), min_size=1, max_size=3).map(".".join).map(parse_destination)


@settings(max_examples=500, derandomize=True, database=None)
@given(dotted_names("ab*>"), dotted_names("ab*>"), dotted_names("ab"))
def test_intersection_matches_exactly_the_names_that_both_patterns_match(left, right, name):
    intersection = intersect_patterns(left, right)
    assert (intersection is not None and matches_pattern(intersection, name)) == (
        matches_pattern(left, name) and matches_pattern(right, name)
    )
