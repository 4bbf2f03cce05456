"""The `transformation` header. The documents have the form that XStream 1.4 writes."""

import json
from xml.etree import ElementTree

import pytest

from tests.support.openwire_client import InMemoryBroker
from tests.support.stomp_memory_client import InMemoryStompClient

QUEUE = "/queue/orders"
TYPED_ENTRIES = [
    {"string": ["string", "<&é>"]},
    {"string": "boolean", "boolean": True},
    {"string": "char", "char": "c"},
    {"string": "null", "null": ""},
    {"string": "bytes", "byte-array": "AQI="},
    {"string": "list", "list": {"int": [1, 2]}},
    *({"string": tag, tag: 1} for tag in ("byte", "short", "int", "long")),
    *({"string": tag, tag: 1.5} for tag in ("float", "double")),
]


def transfer_message(body, transformation, subscribe_headers, **send_headers):
    client = InMemoryStompClient(InMemoryBroker())
    client.send_command("SUBSCRIBE", id="1", destination=QUEUE, **subscribe_headers)
    client.send_command("SEND", body, destination=QUEUE, transformation=transformation, **send_headers)
    [message] = client.pop_frames("MESSAGE")
    return message


@pytest.mark.parametrize("content", ["", {"entry": TYPED_ENTRIES[0]}, {"entry": TYPED_ENTRIES}])
def test_map_keeps_its_types_through_xml_and_json(content):
    headers, xml_body = transfer_message(json.dumps({"map": content}), "jms-map-json", {"transformation": "jms-xml"})
    assert headers["transformation"] == "jms-map-xml"
    headers, json_body = transfer_message(xml_body, "JMS_MAP_XML", {"transformation": "jms-map-json"}, region="eu")
    assert (headers["transformation"], headers["region"]) == ("jms-map-json", "eu")
    assert json.loads(json_body) == {"map": content}


def test_subscriber_without_transformation_receives_the_senders_syntax():
    body = "<map>\n  <entry>\n    <string>a</string>\n    <long>1</long>\n  </entry>\n</map>"
    assert transfer_message(body, "jms-map-xml", {})[1] == body


@pytest.mark.parametrize(
    ("transformation", "body"),
    [
        ("jms-map-json", '{"city":"Oslo"}'),
        ("jms-map-json", '{"map":{"entry":{"string":"a","byte":300}}}'),
        ("jms-map-json", '{"a":' * 5000),
        ("jms-map-xml", "<map>"),
        ("jms-map-xml", "<!DOCTYPE map><map/>"),
        ("jms-map-xml", "<map><entry><string>a</string></entry></map>"),
        ("jms-object-xml", "<pojo/>"),
    ],
    ids=range(7),
)
def test_body_that_cannot_be_converted_stays_text(transformation, body):
    headers, received_body = transfer_message(body, transformation, {"transformation": "jms-xml"})
    assert received_body == body
    assert headers["transformation-error"]


def test_bytes_are_never_converted():
    headers, body = transfer_message("abc", "jms-map-json", {"transformation": "jms-xml"}, content_length=3)
    assert (body, "transformation-error" in headers) == ("abc", False)


def test_advisory_is_converted_to_xml():
    client = InMemoryStompClient(InMemoryBroker())
    client.send_command(
        "SUBSCRIBE", id="1", destination="/topic/ActiveMQ.Advisory.Connection", transformation="jms-xml"
    )
    [(headers, body)] = client.pop_frames("MESSAGE")
    assert (headers["transformation"], ElementTree.fromstring(body).tag) == ("jms-advisory-xml", "ConnectionInfo")
