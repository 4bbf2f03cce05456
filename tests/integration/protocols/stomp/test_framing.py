"""The wire format: headers, line endings, bodies and packet boundaries."""

import random
import time

import pytest

from tests.support.stomp_socket_client import PERSISTENT, encode_frame


@pytest.mark.parametrize(
    ("version", "line"),
    [("1.0", "note:http://host:80/a"), ("1.1", r"note:a\cb\nc\\d"), ("1.2", r"note:a\cb\nc\\d\re")],
    ids=["1.0", "1.1", "1.2"],
)
def test_header_values_are_escaped_as_the_version_requires(broker, queue, version, line):
    client = broker.create_consumer(queue, version=version)
    client.write(f"SEND\ndestination:{queue}\n{line}\n\n\0".encode())
    assert line in client.receive().header_lines


def test_first_of_a_repeated_header_is_used(client, queue):
    client.subscribe(queue)
    client.write(f"SEND\ndestination:{queue}\ndestination:{queue}.other\nhue:red\nhue:blue\n\n\0".encode())
    assert client.receive().headers["hue"] == "red"


def test_lines_may_end_with_crlf(broker, client, queue):
    producer = broker.open_socket()
    producer.write(b"CONNECT\r\naccept-version:1.2\r\nhost:localhost\r\n\r\n\0\r\n")
    assert producer.expect_frame("CONNECTED").headers["version"] == "1.2"
    client.subscribe(queue)
    producer.write(f"SEND\r\ndestination:{queue}\r\nhue:red\r\n\r\none\r\ntwo\0".encode())
    message = client.receive()
    assert (message.headers["hue"], message.body) == ("red", b"one\r\ntwo")


def test_content_length_lets_a_body_hold_any_byte(client, queue):
    body = b"\0\n\n" + bytes(range(256)) + b"\0"
    client.subscribe(queue)
    client.send(queue, body)
    message = client.receive()
    assert (message.headers["content-length"], message.body) == (str(len(body)), body)


def test_frames_may_arrive_one_byte_at_a_time(client, queue):
    client.subscribe(queue)
    stream = encode_frame("SEND", {"destination": queue, "note": "é:", "content-length": 3}, b"a\0b")
    stream += encode_frame("SEND", {"destination": queue}, "żółw")
    for byte in stream:
        client.write(bytes([byte]))
        time.sleep(0.002)
    first, second = client.receive_messages(2)
    assert (first.headers["note"], first.body, second.text) == ("é:", b"a\0b", "żółw")


def test_one_packet_may_hold_many_frames_with_or_without_blank_lines_between(client, queue):
    bodies = [str(number) for number in range(30)]
    client.subscribe(queue)
    frames = [encode_frame("SEND", {"destination": queue}, body) + b"\n" * (int(body) % 3) for body in bodies]
    client.write(b"".join(frames))
    assert client.receive_texts(30) == bodies


def test_non_ascii_destinations_headers_and_bodies_are_preserved(client, queue):
    destination = f"{queue}.größe.注文"
    client.subscribe(destination)
    client.send(destination, "Привет, 世界 🌍", {"città": "Zürich 東京", **PERSISTENT})
    message = client.receive()
    assert message.headers["destination"] == destination
    assert (message.headers["città"], message.text) == ("Zürich 東京", "Привет, 世界 🌍")


def test_one_megabyte_body_arrives_intact_with_or_without_content_length(broker, client, queue):
    binary = random.Random(1).randbytes(1 << 20)
    text = binary[: 1 << 19].hex()
    client.send(queue, binary, PERSISTENT)
    client.send(queue, text, PERSISTENT)
    first, second = broker.create_consumer(queue).receive_messages(2)
    assert [first.body == binary, second.text == text] == [True, True]


def test_empty_body_is_delivered_with_or_without_content_length(client, queue):
    client.subscribe(queue)
    client.send(queue, b"")
    client.send(queue, "")
    assert client.receive_texts(2) == ["", ""]


def test_a_stream_of_large_and_small_frames_arrives_intact(broker, client, queue):
    rng = random.Random(1)
    bodies = [rng.randbytes(rng.choice([10, 33_000, 300_000, 1_000_000]) + number) for number in range(24)]
    frames = [encode_frame("SEND", {"destination": queue, "content-length": len(body)}, body) for body in bodies]
    broker.connect().write(b"\n".join(frames))
    client.subscribe(queue)
    assert [message.body for message in client.receive_messages(len(bodies))] == bodies
