"""A JMSXUserID property cannot spoof the sender, in any encoding of its name."""

import pytest

from tests.support.openwire_client import InMemoryBroker
from zbroker.config.security import SecuritySettings, UserAccount
from zbroker.model.codecs import java
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, MessageFormat
from zbroker.security.user_registry import Principal
from zbroker.session.authorizer import Authorizer


def encode_java_map(name):
    return b"\0\0\0\1" + len(name).to_bytes(2) + name + b"\x09\0\4root"


@pytest.mark.parametrize(
    ("message_format", "properties", "expected_user"),
    [
        (MessageFormat.NATIVE, b"\xa1\x6aJMSXUserID\x64root", "ann"),
        (MessageFormat.NATIVE, b"\xa1\x7f\x64JMSX\x66UserID\xff\x64root", "ann"),
        (MessageFormat.NATIVE, b"\xa1\x61n\x18\x7f", None),
        (MessageFormat.OPENWIRE, encode_java_map(b"JMSXUserID"), "ann"),
        (MessageFormat.OPENWIRE, encode_java_map(b"\xc1\x8aMSXUserID"), "ann"),
        (MessageFormat.OPENWIRE, encode_java_map(b"\xe0\x81\x8aMSXUserID"), "ann"),
        (MessageFormat.OPENWIRE, java.encode_map({"n": 0xC1E081}), None),
    ],
)
def test_user_id_property_is_overridden_by_the_authenticated_user(message_format, properties, expected_user):
    broker = InMemoryBroker(security=SecuritySettings(users=(UserAccount(name="ann", password="secret"),)))
    authorizer = Authorizer(broker.worker.auth_service, "test", broker.worker.session_factory.logs.access_denials)
    authorizer.set_principal(Principal("ann", frozenset()), False)
    envelope = Envelope(
        parse_destination("q"), "c:1:1", message_format, BodyKind.EMPTY, True, raw_properties=properties
    )
    assert authorizer.stamp_envelope(envelope).user_id == expected_user
