"""URI parsing and password redaction."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zbroker.model.errors import ConfigurationError
from zbroker.model.uri import MAX_NESTING_DEPTH, MAX_URI_CHARACTERS, Uri, format_unknown_name, parse_uri


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("TCP://Host:61616?a=1&b=x%20y+z", Uri("tcp", "Host", 61616, "", {"a": "1", "b": "x y+z"})),
        (" tcp://[::1]:0 ", Uri("tcp", "::1", 0, "", {})),
        ("tcp://[fe80::1%25eth0]", Uri("tcp", "fe80::1%eth0", None, "", {})),
        ("vm://brøker?broker.persistent=false", Uri("vm", "brøker", None, "", {"broker.persistent": "false"})),
        ("ipc:///run/z%20b.sock", Uri("ipc", "", None, "/run/z b.sock", {})),
        ("peer://group/name", Uri("peer", "group", None, "/name", {})),
        ("tcp://ann:p%2F@ss@h:1", Uri("tcp", "h", 1, "", {}, (), "ann", "p/@ss")),
    ],
)
def test_simple_uris_are_split_and_decoded(text, expected):
    assert parse_uri(text) == expected


def test_composites_nest_and_each_level_keeps_its_options():
    uri = parse_uri("failover:(tcp://a:1?x=y, static:(tcp://b,tcp://c)?n=1)?priorityURIs=tcp://a:1,tcp://b")
    first, nested = uri.components
    assert uri.options == {"priorityURIs": "tcp://a:1,tcp://b"}
    assert first == parse_uri("tcp://a:1?x=y")
    assert ([part.host for part in nested.components], nested.options) == (["b", "c"], {"n": "1"})


@pytest.mark.parametrize("form", ["failover:{}", "failover://{}", "failover://({})"])
def test_parentheses_and_slashes_are_optional(form):
    parts = "tcp://a:1,tcp://b:2?x=y"
    assert parse_uri(form.format(parts)) == parse_uri(f"failover:({parts})")


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "scheme"),
        ("localhost:61616", "scheme"),
        ("failover:()", "scheme"),
        ("failover:(tcp://a,)", "scheme"),
        ("failover:(tcp://a", "unbalanced"),
        ("failover:tcp://a)", "unbalanced"),
        ("failover:(tcp://a)x", "after its closing"),
        ("tcp://a:65536", "port"),
        ("tcp://a:", "port"),
        ("tcp://::1", "brackets"),
        ("tcp://a b", "host"),
        ("tcp://a?x", "name=value"),
        ("a:(" * (MAX_NESTING_DEPTH + 1) + "tcp://a" + ")" * (MAX_NESTING_DEPTH + 1), "nested"),
        pytest.param("tcp://" + "a" * MAX_URI_CHARACTERS, "limit", id="long"),
    ],
)
def test_a_bad_uri_is_rejected_with_the_reason(text, expected_error):
    with pytest.raises(ConfigurationError, match=expected_error):
        parse_uri(text)


@pytest.mark.parametrize(
    "text",
    [
        "tcp://ann:hunter2@h:1",
        "failover:(tcp://ann:hunter2@h?jms.password=hunter2)?nested.keyStorePassword=hunter2",
        "failover:(tcp://h)?priorityURIs=tcp://ann:hunter2@h",
        "tcp://ann:hunter2/x@h",
        "tcp://ann:/hunter2@h",
        "tcp://ann:(hunter2@h:x",
        "ann:hunter2@h",
        "failover:tcp://ann:hunter2,hunter2@h",
        "tcp://h:x?password=hunter2",
    ],
)
def test_passwords_are_shown_neither_in_a_uri_nor_in_its_errors(text):
    try:
        uri = parse_uri(text)
        displayed = f"{uri} {uri!r}"
    except ConfigurationError as error:
        displayed = str(error)
    assert "***" in displayed
    assert "hunter2" not in displayed


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from(["tcp://", "a:(", "b:", "[::1]", "%0A", "%", "é", "?k=", *"():,/&1 h"]), max_size=9))
def test_any_text_is_rejected_or_round_trips(pieces):
    try:
        uri = parse_uri("".join(pieces))
    except ConfigurationError as error:
        assert "\n" not in str(error)
    else:
        assert parse_uri(str(uri)) == uri


def test_unknown_option_error_suggests_the_closest_name():
    with pytest.raises(ConfigurationError, match="unknown option 'timout'; did you mean 'timeout'"):
        parse_uri("tcp://a?timout=1").check_options(["timeout", "randomize"])
    assert format_unknown_name("option", "useasyncsend", ["jms.useAsyncSend"]).endswith("'jms.useAsyncSend'?")
    assert format_unknown_name("option", "zzz", ["b", "a"]).endswith("expected one of a, b")
