"""The GET requests and metrics of the HTTP API, against a real broker."""

import re
import shutil
import subprocess

import pytest

import zbroker
from tests.support.broker import wait_until
from tests.support.flow_control import send_numbered_messages
from zbroker.admin.stats_collector import DestinationRow


def test_a_queue_counts_waiting_unacknowledged_and_requeued_messages(admin, client, queue, name):
    client.send_all(queue, list("abcde"))
    consumer = admin.stomp.create_consumer(queue, {"activemq.prefetchSize": 2}, ack="client-individual")
    consumer.ack(consumer.receive())
    consumer.receive_messages(2)
    expected = {"depth": 2, "unacknowledged": 2, "consumers": 1, "enqueued": 5, "delivered": 3, "returned": 0}
    assert expected.items() <= admin.get_destination_stats(name).items()
    consumer.disconnect()
    expected |= {"depth": 4, "unacknowledged": 0, "consumers": 0, "returned": 2}
    assert expected.items() <= admin.get_destination_stats(name).items()


def test_totals_keep_the_counts_of_a_deleted_queue(admin, client, queue, name):
    client.send(queue, "a")
    before = admin.get_json("status")["totals"]
    admin.post_json("delete", destination=name)
    after = admin.get_json("status")["totals"]
    assert after["enqueued"] >= before["enqueued"]
    assert after["delivered"] == before["delivered"]


def test_lists_are_filtered_sorted_and_paged(admin, client, name):
    for suffix, count in {"a": 2, "b": 3, "c": 1, "d": 2}.items():
        client.send_all(f"/queue/{name}.{suffix}", ["x"] * count)
    page = admin.get_json("destinations", filter=name.upper(), sort="-depth", offset=1, limit=2)
    assert (page["total"], [row["name"][-1] for row in page["items"]]) == (4, ["a", "d"])


def test_a_topic_counts_published_messages_and_lists_its_subscriptions(admin, client, topic, name):
    client.send(topic, "before subscribing")
    durable = admin.stomp.connect({"client-id": f"a/{name}"})
    durable.subscribe(topic, {"activemq.subscriptionName": "all/of it", "selector": "n = 1"})
    durable.disconnect()
    admin.stomp.create_consumer(topic)
    client.send(topic, "after subscribing", {"persistent": "true"})
    assert {"enqueued": 2, "consumers": 2}.items() <= admin.get_destination_stats(f"topic://{name}").items()
    rows = admin.get_json("subscriptions", destination=f"topic://{name}", sort="kind")["items"]
    assert [(row["kind"], row["selector"]) for row in rows] == [("durable", "n = 1"), ("plain", "")]
    assert rows[0]["name"] == f"subscription://a%2F{name}/all/of it"
    assert [admin.list_bodies(row["name"]) for row in rows] == [[], []]


def test_connections_and_consumers_name_their_clients(admin, queue, name):
    admin.stomp.connect({"client-id": name}).subscribe(queue, {"activemq.prefetchSize": 7})
    [connection] = admin.get_json("connections", filter=name)["items"]
    assert {"protocol": "stomp", "state": "running", "consumers": 1}.items() <= connection.items()
    [consumer] = admin.get_json("consumers", destination=name)["items"]
    assert (consumer["connection"], consumer["prefetch"]) == (connection["id"], 7)
    assert "admin" not in {row["protocol"] for row in admin.get_json("connections")["items"]}


def test_browsing_pages_through_a_backlog_on_disk_in_order(admin, client, name):
    send_numbered_messages(
        client, f"/queue/paged.{name}", range(2500), headers=lambda n: {"persistent": str(n % 3 > 0).lower()}
    )
    numbers, after = [], "0:0"
    while after:
        page = admin.get_json("messages", destination=f"paged.{name}", limit=700, body_bytes=8, after=after)
        numbers += [int(item["body"].split()[0]) for item in page["items"]]
        after = page["next"]
    assert numbers == list(range(2500))
    assert admin.get_destination_stats(f"paged.{name}")["depth"] == 2500


def test_browsing_follows_priorities_and_can_list_unacknowledged_messages(admin, client, name):
    for priority in (1, 9, 5):
        client.send(f"/queue/ranked.{name}", str(priority), {"priority": priority})
    assert admin.list_bodies(f"ranked.{name}") == ["9", "5", "1"]
    admin.stomp.create_consumer(f"/queue/ranked.{name}", {"activemq.prefetchSize": 1}, ack="client").receive()
    assert (admin.list_bodies(f"ranked.{name}", held="true"), admin.list_bodies(f"ranked.{name}")) == (
        ["9"],
        ["5", "1"],
    )


def test_every_kind_of_body_and_property_is_shown(admin, name):
    with zbroker.connect(admin.uri) as connection:
        producer = connection.producer(name)
        producer.send("ééé", properties={"big": 1 << 60, "nan": float("nan"), "raw": b"\xff", "n": 1})
        producer.send(b"\xff\xfe")
        producer.send({"a": 1})
    text, binary, mapping = admin.get_json("messages", destination=name)["items"]
    assert text["properties"] == {"big": str(1 << 60), "nan": "nan", "raw": "/w==", "n": 1}
    assert [(message["encoding"], message["body"]) for message in (binary, mapping)] == [
        ("base64", "//4="),
        ("json", '{"a":1}'),
    ]
    [truncated_message] = admin.get_json("messages", destination=name, id=text["id"], body_bytes=3)["items"]
    assert (truncated_message["body"], truncated_message["truncated"], truncated_message["size_bytes"]) == (
        "é",
        True,
        6,
    )


@pytest.mark.parametrize(
    ("age_ms", "rate", "is_unhealthy"), [(60_000, 0, False), (60_001, 0, True), (60_001, 5, False)]
)
def test_a_queue_with_stalled_consumers_is_unhealthy(age_ms, rate, is_unhealthy):
    row = DestinationRow("queue://q", "queue", depth=1, consumers=1, oldest_ms=1, deliver_rate=rate)
    assert row.is_unhealthy(1 + age_ms) == is_unhealthy


def test_a_huge_map_is_not_decoded(admin, name):
    with zbroker.connect(admin.uri) as connection:
        connection.producer(name).send({"many": [None] * 300_000})
    [message] = admin.get_json("messages", destination=name)["items"]
    assert (message["kind"], message["encoding"], message["truncated"]) == ("map", "base64", True)


@pytest.mark.parametrize(
    ("path", "status", "expected_text"),
    [
        ("/api/destinations?sort=dept", 400, "depth"),
        ("/api/destinations?limit=-1", 400, "limit"),
        ("/api/destinations?colour=red", 400, "colour"),
        ("/api/destinations?limit=1&limit=2", 400, "twice"),
        ("/api/destinations?destination=x://y", 400, "scheme"),
        ("/api/messages", 400, "destination"),
        ("/api/messages?destination=%ff%00", 400, "control character"),
        ("/api/messages?destination=nowhere", 404, "queue://nowhere does not exist"),
        ("/api/messages?destination=subscription://x", 404, "does not exist"),
        ("/api/messages?destination=zbroker.scheduled", 400, "jobs"),
        ("/api/purge", 405, "POST"),
        ("/../api.py", 404, "unknown path"),
    ],
)
def test_an_invalid_get_returns_the_cause(admin, path, status, expected_text):
    response = admin.request("GET", path)
    assert (response.status, expected_text in response.error_message) == (status, True), response.error_message


def test_metrics_escape_labels_and_include_queue_statistics(admin, name):
    admin.post_json("send", destination=f'{name}"\\é', body="x")
    text = admin.request("GET", "/metrics").body.decode()
    assert f'zbroker_destination_depth{{destination="queue://{name}\\"\\\\é"}} 1\n' in text
    assert re.search(r"^zbroker_up 1$", text, re.MULTILINE)


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_promtool_accepts_the_metrics(admin, client, queue, topic):
    client.send_all(f"{queue},{topic}", ["x"])
    body = admin.request("GET", "/metrics").body
    result = subprocess.run(["promtool", "check", "metrics"], input=body, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_rates_are_computed_from_an_earlier_snapshot(admin, client, queue, name):
    def get_enqueue_rate():
        client.send(queue, "x")
        return admin.get_destination_stats(name)["enqueue_rate"]

    assert wait_until(get_enqueue_rate) > 0
