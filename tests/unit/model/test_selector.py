"""Parsing and evaluation of JMS selectors."""

import re

import cbor2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.paths import REPOSITORY_ROOT
from zbroker.model.destination import parse_destination
from zbroker.model.errors import InvalidSelectorError
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.model.selector import parse_selector

CONVERT = "convert_string_expressions:"
PROPERTIES = {"n": 2, "x": 2.5, "yes": True, "no": False, "s": "O'Neil", "digits": "21", "raw": b"a", "größe": 1}


def build_message(properties=PROPERTIES, raw=None):
    raw = cbor2.dumps(properties) if raw is None else raw
    envelope = Envelope(parse_destination("orders"), "ID:c:1:1", MessageFormat.NATIVE, BodyKind.TEXT, True, 4, raw)
    return Message(envelope, 7, 1_700_000_000_000, 0, b"")


def evaluate_selector(text, properties=PROPERTIES, prefix=""):
    """Return True, False or None. Only "unknown" fails both a condition and its negation."""
    if parse_selector(prefix + text).matches(build_message(properties)):
        return True
    return False if parse_selector(f"{prefix}NOT ({text})").matches(build_message(properties)) else None


@pytest.mark.parametrize(
    "text",
    [
        "n + 2 * n = 6 and (n + 2) * n = 8",
        "n - 1 - 1 = 0 AND 5 / n = x AND -7 % n = -1 AND -n < -1 AND n--1 = 3 AND +n = 2",
        "n = 2.0 AND x > n AND x <= 25e-1 AND .5 < 1. AND x = 2.5f",
        "n = 2L AND 0x1F = 31 AND 010 = 8 AND -9223372036854775808 < 0",
        "n = 2 OR n = 1 AND no",
        "NOT n = 1 AND NOT no AND NOT NOT yes",
        "yes AND yes = TRUE AND no = false AND n > 1 = TRUE",
        "s = 'O''Neil' AND s <> 'o''neil' AND s + n = 'O''Neil2'",
        "n BETWEEN 2 AND 2 AND n NOT BETWEEN 3 AND 4 AND digits IN ('1', '21') AND s NOT IN ('x')",
        "größe = 1 AND android IS NULL AND notice IS NULL AND xpath IS NULL AND $_1 IS NULL AND N IS NULL",
        "n /* two */ = -- a comment\n 2",
        "n IS NOT NULL AND absent + 1 IS NULL",
        "absent > 1 OR yes",
        "n <> '2' AND yes <> 1 AND n NOT LIKE '2' AND raw <> 'a'",
        "absent = missing AND 1 <> absent",
        "9007199254740993 <> 9007199254740992",
    ],
)
def test_true_conditions_match(text):
    assert evaluate_selector(text) is True


@pytest.mark.parametrize(
    "text", ["digits = 21", "digits > 1", "digits NOT BETWEEN 1 AND 2", "yes > 0", "n", "absent > 1 AND no"]
)
def test_incompatible_types_compare_as_false(text):
    assert evaluate_selector(text) is False


@pytest.mark.parametrize(
    "text",
    [
        *("absent", "absent = 1", "absent <> 1", "1 < absent", "-absent = 1", "absent + 1 > 0", "NULL"),
        *("absent IN ('a')", "n IN ('2')", "absent LIKE '%'", "absent BETWEEN 1 AND 2", "absent AND yes"),
        "absent OR no",
    ],
)
def test_missing_values_are_unknown(text):
    assert evaluate_selector(text) is None


@pytest.mark.parametrize(
    "text",
    ["n / 0 > 1", "n % 0 = 0", "9223372036854775807 + n > 0", "s * 2 = 0", "yes + 1 = 2", "1e999 % 2 = 0"],
)
def test_undefined_arithmetic_matches_nothing(text):
    assert evaluate_selector(text) is None
    assert evaluate_selector(f"({text}) IS NULL") is None


def test_concatenation_length_is_limited():
    assert evaluate_selector("s + s <> ''", {"s": "a" * 32_768}) is True
    assert evaluate_selector("s + s <> ''", {"s": "a" * 32_769}) is None


def test_malformed_properties_match_nothing_but_headers_still_match():
    malformed = build_message(raw=b"\xff")
    assert not parse_selector("n IS NULL").matches(malformed)
    assert parse_selector("JMSPriority = 4").matches(malformed)


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ("100", "v > 20", True),
        ("3", "v > 20", False),
        ("20.5", "20 < v", True),
        ("-1e2", "v = -100", True),
        ("3", "v + 1 = 4 AND v * v = 9 AND -v = -3", True),
        ("TRUE", "v = TRUE", True),
        ("007", "v = '7'", False),
        ("1_0", "v = 10", False),
        ("inf", "v > 0", False),
        pytest.param("9" * 5000, "v < 0", False, id="long"),
    ],
)
def test_the_convert_prefix_reads_strings_as_numbers(value, text, expected):
    assert evaluate_selector(text, {"v": value}, CONVERT) is expected


@pytest.mark.parametrize("prefix", [f"{CONVERT}hyphenated_props:", f"hyphenated_props:{CONVERT}"])
def test_the_hyphen_prefix_allows_hyphens_in_names(prefix):
    properties = {"a-b": "7", "a": 3, "b": 2}
    assert evaluate_selector("a-b = 7 AND a - b = 1", properties, prefix)
    assert evaluate_selector("a-b = 1", properties)
    assert parse_selector(f"{prefix}a").text == f"{prefix}a"


@pytest.mark.parametrize("text", ["", " \n", CONVERT])
def test_a_blank_selector_matches_everything(text):
    assert parse_selector(text).matches(build_message())


def test_headers_are_selected_by_their_jms_names():
    message = build_message({"JMSType": "a property"})
    envelope = message.envelope
    envelope.correlation_id, envelope.group_id, envelope.group_sequence, envelope.user_id = "c", "g", 3, "ann"
    envelope.reply_to, envelope.original_destination = parse_destination("back"), parse_destination("topic://t")
    message.expires_ms, message.redelivery_count, message.is_first_in_group = 9, 1, True
    for text in [
        "JMSCorrelationID = 'c' AND JMSType IS NULL AND JMSPriority = 4 AND JMSDeliveryMode = 'PERSISTENT'",
        "JMSDestination = 'topic://t' AND JMSReplyTo = 'queue://back' AND JMSMessageID = 'ID:c:1:1:7'",
        "JMSXGroupID = 'g' AND JMSXGroupSeq = 3 AND JMSXGroupFirstForConsumer AND JMSXUserID = 'ann'",
        "JMSTimestamp = 1700000000000 AND JMSExpiration = 9 AND JMSRedelivered AND JMSXDeliveryCount = 2",
        "JMSActiveMQBrokerInTime = JMSTimestamp AND JMSActiveMQBrokerOutTime = 0 AND JMSXProducerTXID IS NULL",
        "JMSActiveMQBrokerPath = 'null'",
    ]:
        assert parse_selector(text).matches(message), text


def test_result_is_not_cached_if_it_depends_on_more_than_the_envelope():
    selector = parse_selector("n = 2 AND yes AND NOT JMSRedelivered")
    first = build_message()
    redelivered = first.copy()
    redelivered.redelivery_count = 1
    assert [selector.matches(message) for message in (first, redelivered, first)] == [True, False, True]


def test_cached_result_is_not_reused_for_another_envelope():
    one, two = build_message({"n": 1}), build_message({"n": 2})
    assert [parse_selector("n = 1").matches(message) for message in (one, one, two, two, one)] == [1, 1, 0, 0, 1]


@settings(derandomize=True, max_examples=400)
@given(st.text("ab%_", max_size=7), st.text("ab\n😀", max_size=7))
def test_like_agrees_with_a_regular_expression(pattern, value):
    expected = re.fullmatch(pattern.replace("%", ".*").replace("_", "."), value, re.DOTALL) is not None
    assert evaluate_selector(f"v LIKE '{pattern}'", {"v": value}) is expected


@pytest.mark.parametrize(
    ("pattern", "value", "expected"),
    [("a!_b", "a_b", True), ("a!_b", "axb", False), ("%!%", "50%", True), ("!!!a!", "!!a!", True), (".*", "a", False)],
)
def test_like_escapes_only_special_characters(pattern, value, expected):
    assert evaluate_selector(f"v LIKE '{pattern}' ESCAPE '!'", {"v": value}) is expected


def test_like_terminates_on_a_pattern_that_causes_catastrophic_backtracking():
    assert evaluate_selector(f"v LIKE '{'%a_' * 300}%b%'", {"v": "a" * 60_000}) is False


def test_long_operator_chains_do_not_exceed_the_depth_limit():
    numbers = range(3000)
    assert evaluate_selector(" OR ".join(f"v={number}" for number in numbers), {"v": 2999})
    assert evaluate_selector(" AND ".join(f"v>{number}" for number in numbers), {"v": 2999}) is False
    assert evaluate_selector(f"v IN ({','.join(repr(str(number)) for number in numbers)})", {"v": "2999"})
    assert evaluate_selector("(" * 3000 + "no" + " OR yes)" * 3000)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("hue = = 'red", "character 7: unexpected '='"),
        (f"{CONVERT}size >", "'size >' is invalid at character 7: unexpected end of input"),
        ("a = 'red", "character 5: this string or comment is never closed"),
        ("a /* b", "never closed"),
        ('a = "red"', "single quotes"),
        ("a != 1", "write <>"),
        ("a IN (1)", "expected a string"),
        ("1 IN ('a')", "name of a property"),
        ("a = NULL", "IS NULL"),
        ("a > 'b'", "needs numbers"),
        ("(a > 1) + 1 = 2", "needs numbers"),
        ("a + 1", "needs a condition"),
        ("a AND 'b'", "AND needs a condition"),
        ("a = 09", "octal"),
        ("a = 9223372036854775809", "64 bits"),
        ("a LIKE 'b' ESCAPE 'cd'", "one character"),
        ("xpath '//a'", "XPATH is not supported"),
        ("REGEX('a', b)", "functions such as REGEX"),
        ("a = '\ud800'", "Unicode"),
        pytest.param("a = " + "9" * 5000, "64 bits", id="digits"),
        pytest.param("NOT " * 5000 + "a", "nested more than 128", id="not"),
        pytest.param("a = " + "-" * 5000 + "1", "nested more than 128", id="signs"),
        pytest.param("(a OR " * 5000 + "a" + ")" * 5000, "nested more than 128", id="parentheses"),
        pytest.param(f"a LIKE '{'b' * 1025}'", "1,024", id="pattern"),
        pytest.param(" OR ".join(["a LIKE '%b_%'"] * 33), "at most 32", id="patterns"),
        pytest.param("a" * 65_537, "limit is 65,536", id="length"),
    ],
)
def test_invalid_selector_is_rejected_with_position_and_reason(text, expected_error):
    with pytest.raises(InvalidSelectorError, match=re.escape(expected_error)):
        parse_selector(text)


def test_selector_cache_is_bounded():
    first = parse_selector("cached = 1")
    assert parse_selector("cached = 1") is first
    for number in range(300):
        parse_selector(f"other = {number}")
    assert parse_selector("cached = 1") is not first


def test_documented_examples_are_correct():
    documentation = (REPOSITORY_ROOT / "docs/selectors.md").read_text()
    examples = re.findall(r"^\| `(.*)` \| (yes|no) \|$", documentation, re.MULTILINE)
    message = build_message({"region": "eu", "weight": 21, "rush": True, "sku": "A1-23"})
    assert examples
    assert [(text, "yes" if parse_selector(text).matches(message) else "no") for text, _ in examples] == examples


@pytest.mark.parametrize(
    ("first", "second", "is_equivalent"),
    [
        ("region = 'eu'", "region='eu'", True),
        ("", "  ", True),
        ("a = 1 and not b", "(a=1) AND NOT (b) /* comment */", True),
        ("a AND (b AND c)", "c AND b AND a", True),
        ("a IN ('x', 'y')", "a in ('y','x')", True),
        ("a = 16", "a = 0x10", True),
        ("a LIKE 'x!%' ESCAPE '!'", "a LIKE 'x#%' ESCAPE '#'", True),
        ("-a + 1 > 2 OR b IS NULL", "(-a+1)>2 or b is null", True),
        ("region = 'eu'", "Region = 'eu'", False),
        ("a = 'x y'", "a = 'xy'", False),
        ("a = 1", "a = TRUE", False),
        ("a < 1", "a <= 1", False),
        ("a AND b", "a OR b", False),
        ("a AND (b OR c)", "a AND b OR c", False),
        ("a LIKE 'x_'", "a LIKE 'x!_' ESCAPE '!'", False),
        ("a = 1", CONVERT + "a = 1", False),
        ("JMSType = 'a'", "JMSCorrelationID = 'a'", False),
        ("a OR 1 / n > 0", "1 / n > 0 OR a", False),  # a division by zero fails the whole selector
    ],
)
def test_selectors_are_equivalent_only_if_they_differ_only_in_syntax(first, second, is_equivalent):
    assert parse_selector(first).is_equivalent(parse_selector(second)) is is_equivalent
