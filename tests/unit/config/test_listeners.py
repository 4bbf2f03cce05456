"""Parsing of listener URIs."""

import pytest

from zbroker.config.listeners import ListenerSettings, parse_listener
from zbroker.model.errors import ConfigurationError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tcp://0.0.0.0:0", ListenerSettings("tcp", "0.0.0.0", 0)),
        ("auto+nio://[::]:5", ListenerSettings("tcp", "::", 5)),
        ("nio://localhost/", ListenerSettings("tcp", "localhost", 61616)),
        ("stomp+nio://localhost", ListenerSettings("stomp", "localhost", 61613)),
        ("https://h", ListenerSettings("http", "h", 8161, tls=True)),
        (
            "stomp+nio+ssl://h:1?transport.needClientAuth=true&transport.enabledProtocols=TLSv1.3",
            ListenerSettings("stomp", "h", 1, tls=True, need_client_certificate=True, tls_protocols="TLSv1.3"),
        ),
        (
            "tcp://h:1?discoveryUri=multicast://default",
            ListenerSettings("tcp", "h", 1, discovery_uri="multicast://default"),
        ),
        ("ipc:///run/z.sock", ListenerSettings("ipc", path="/run/z.sock")),
        ("ipc://run/z.sock", ListenerSettings("ipc", path="run/z.sock")),
        (
            "tcp://h:1?socketBufferSize=131072&transport.ioBufferSize=16k&maximumConnections=9"
            "&wireFormat.maxFrameSize=1mb&wireFormat.maxInactivityDuration=0",
            ListenerSettings("tcp", "h", 1, "", 131_072, 16_384, 9, 1_048_576, 0),
        ),
    ],
)
def test_a_uri_is_parsed_to_listener_settings(text, expected):
    assert parse_listener(text) == expected


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("stomp://h:1?needClientAuth=true", "needs a TLS scheme"),
        ("tpc://h:1", "did you mean 'tcp'"),
        ("tcp://:1", "needs a host"),
        ("tcp://h:1/path", "no path"),
        ("tcp://ann:secret@h:1", r"ann:\*\*\*@h:1: a listener takes no user"),
        ("ipc://", "needs a path"),
        ("tcp://h:1?socketBuferSize=1", "did you mean 'socketBufferSize'"),
        ("tcp://h:1?maximumConnections=many", "maximumConnections: must be a whole number"),
        ("tcp://h:1?ioBufferSize=0", "ioBufferSize: must be at least 1"),
    ],
)
def test_an_invalid_listener_is_rejected_with_the_cause(text, expected_error):
    with pytest.raises(ConfigurationError, match=expected_error):
        parse_listener(text)
