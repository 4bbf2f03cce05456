"""The POST requests of the HTTP API, against a real broker."""

import pytest

from tests.support.admin import AdminBroker
from tests.support.broker import wait_until
from tests.support.flow_control import receive_numbers, send_numbered_messages

PERSISTENT = {"persistent": "true"}


def build_expected_result(count, skipped=0):
    return {"count": count, "skipped": skipped, "complete": True}.items()


def build_mixed_headers(number):
    return {"persistent": str(number % 3 > 0).lower(), "odd": number % 2}


def test_a_sent_message_arrives_with_its_headers(admin, queue, name):
    sent = admin.post_json("send", destination=name, body="hé", properties={"n": 1}, priority=7, correlation_id="c")
    message = admin.stomp.create_consumer(queue).receive()
    assert message.text == "hé"
    expected = {"message-id": sent["id"], "n": "1", "priority": "7", "correlation-id": "c", "persistent": "true"}
    assert expected.items() <= {name: value.replace("\\c", ":") for name, value in message.headers.items()}.items()


def test_a_send_to_a_full_queue_is_rejected_with_the_limit(admin, name):
    admin.post_json("send", destination=f"small.{name}", body="x" * 30_000)
    response = wait_until(
        lambda: (attempt := admin.post("send", destination=f"small.{name}", body="x")).status != 200 and attempt
    )
    assert (response.status, "memory limit of 20,000 bytes" in response.error_message) == (507, True)


def test_a_purge_removes_selected_messages_and_skips_unacknowledged_ones(admin, client, queue, name):
    send_numbered_messages(client, queue, range(10), 8, build_mixed_headers)
    consumer = admin.stomp.create_consumer(queue, {"activemq.prefetchSize": 1}, ack="client")
    consumer.receive()
    assert build_expected_result(2) <= admin.post_json("purge", destination=name, selector="odd = '1'", limit=2).items()
    [first] = admin.get_json("messages", destination=name, limit=1)["items"]
    assert build_expected_result(1) <= admin.post_json("purge", destination=name, ids=[first["id"]]).items()
    assert build_expected_result(0) <= admin.post_json("purge", destination=name, ids=[]).items()
    assert [body[0] for body in admin.list_bodies(name)] == list("456789")
    assert build_expected_result(6) <= admin.post_json("purge", destination=name).items()
    consumer.disconnect()
    assert [body[0] for body in admin.list_bodies(name)] == ["0"]


def test_a_limited_purge_of_pages_on_disk_stops_at_the_exact_message(admin, client, name):
    send_numbered_messages(client, f"/queue/paged.{name}", range(3000), headers=build_mixed_headers)
    assert build_expected_result(2001) <= admin.post_json("purge", destination=f"paged.{name}", limit=2001).items()
    assert receive_numbers(admin.stomp.create_consumer(f"/queue/paged.{name}"), 999) == list(range(2001, 3000))


def test_a_move_keeps_order_ids_and_headers(admin, client, queue, name):
    send_numbered_messages(client, f"/queue/paged.{name}", range(3000), headers=build_mixed_headers)
    [before] = admin.get_json("messages", destination=f"paged.{name}", selector="odd = '1'", limit=1)["items"]
    assert (
        build_expected_result(1500)
        <= admin.post_json("move", destination=f"paged.{name}", to=name, selector="odd = '1'").items()
    )
    [after] = admin.get_json("messages", destination=name, limit=1)["items"]
    assert after.pop("copy_id") != before.pop("copy_id")
    assert after == before | {"destination": f"queue://{name}", "original_destination": f"queue://paged.{name}"}
    assert receive_numbers(admin.stomp.create_consumer(queue), 1500) == list(range(1, 3000, 2))
    assert receive_numbers(admin.stomp.create_consumer(f"/queue/paged.{name}"), 1500) == list(range(0, 3000, 2))


def test_a_move_stops_at_the_limit_of_its_target_and_loses_nothing(admin, client, queue, name):
    send_numbered_messages(client, queue, range(5000))
    moved = admin.post_json("move", destination=name, to=f"small.{name}")
    assert (moved["complete"], "memory limit" in moved["reason"]) == (False, True)
    assert (admin.get_destination_stats(f"small.{name}")["depth"], admin.get_destination_stats(name)["depth"]) == (
        moved["count"],
        5000 - moved["count"],
    )


def test_a_replay_restores_the_message_and_reaches_only_the_queue_that_failed(admin, client):
    client.send("/queue/individual.fork", "poison", {"colour": "red", **PERSISTENT})
    consumer = admin.stomp.create_consumer("/queue/individual.fork", ack="client-individual")
    first = consumer.receive()
    consumer.nack(first)
    dead_letter_queue = "ActiveMQ.DLQ.Queue.individual.fork"
    client.send(f"/queue/{dead_letter_queue}", "regular message")
    assert admin.get_destination_stats(dead_letter_queue)["dead_letters"]
    replayed = admin.post_json("replay", destination=dead_letter_queue)
    assert (build_expected_result(1, 1) <= replayed.items(), replayed["reason"]) == (True, "it is not a dead letter")
    replayed_message = consumer.receive()
    assert (replayed_message.text, replayed_message.headers | {"ack": ""}) == ("poison", first.headers | {"ack": ""})
    assert (admin.list_bodies(dead_letter_queue), admin.list_bodies("fork.copy")) == (["regular message"], ["poison"])


def test_a_replay_reaches_only_the_subscription_that_failed(admin, client, name):
    topic, subscribers = f"/topic/individual.{name}", []
    for client_prefix in "ab":
        subscribers.append(admin.stomp.connect({"client-id": client_prefix + name}))
        subscribers[-1].subscribe(topic, {"activemq.subscriptionName": "s"}, ack="client-individual")
    non_durable = admin.stomp.create_consumer(topic, ack="client-individual")
    client.send(topic, "poison", PERSISTENT)
    for subscriber in (subscribers[0], non_durable):
        subscriber.nack(subscriber.receive())
    assert (
        build_expected_result(1, 1)
        <= admin.post_json("replay", destination=f"ActiveMQ.DLQ.Topic.individual.{name}").items()
    )
    assert subscribers[0].receive().text == "poison"
    assert [row["enqueued"] for row in admin.get_json("subscriptions", filter=f"{name}/s")["items"]] == [2, 1]


def test_a_replay_recreates_a_deleted_original_destination(admin, client, name):
    client.send(f"/queue/individual.{name}", "late", {"expires": 1, **PERSISTENT})
    dead_letter_queue = f"ActiveMQ.DLQ.Queue.individual.{name}"
    wait_until(
        lambda: (
            admin.get_json("destinations", destination=dead_letter_queue, troubled="false")["total"]
            and admin.list_bodies(dead_letter_queue)
        )
    )
    admin.post_json("delete", destination=f"individual.{name}")
    assert build_expected_result(1) <= admin.post_json("replay", destination=dead_letter_queue).items()
    [message] = admin.get_json("messages", destination=f"individual.{name}")["items"]
    assert (message["expires_ms"], message["properties"]) == (None, {})


def test_pause_and_resume_survive_a_crash(tmp_path):
    with AdminBroker(tmp_path, workers=1) as admin:
        admin.post_json("send", destination="q", body="a")
        admin.post_json("pause", destination="q")
        admin.restart(workers=2)
        consumer = admin.stomp.create_consumer("/queue/q", ack="client")
        admin.post_json("send", destination="q", body="b")
        assert admin.stomp.browse("/queue/q") == ["a", "b"]
        assert {"paused": True, "delivered": 0, "consumers": 1}.items() <= admin.get_destination_stats("q").items()
        admin.post_json("resume", destination="q")
        assert consumer.receive_texts(2) == ["a", "b"]
        admin.kill_child("worker 1")
        wait_until(lambda: admin.request("GET", "/ready").status == 200)
        assert {"paused": False, "depth": 2}.items() <= admin.get_destination_stats("q").items()


def test_a_queue_with_a_consumer_is_deleted_only_once_its_connection_is_closed(admin, queue, name):
    consumer = admin.stomp.connect({"client-id": name})
    consumer.subscribe(queue)
    assert "active consumer" in admin.post("delete", destination=name).error_message
    [connection] = admin.get_json("connections", filter=name)["items"]
    admin.post_json("connections/close", id=connection["id"])
    consumer.expect_close()
    wait_until(lambda: admin.post("delete", destination=name).status == 200)
    assert admin.get_json("destinations", destination=name)["total"] == 0


def test_jobs_are_listed_and_cancelled_even_while_they_repeat(admin, client, queue, name):
    client.send(queue, "later", {"AMQ_SCHEDULED_DELAY": 3_600_000})
    [delayed_job] = admin.get_json("jobs", destination=name)["items"]
    assert (delayed_job["body"], delayed_job["destination"], delayed_job["job"]["repeat"]) == (
        "later",
        f"queue://{name}",
        0,
    )
    assert "1 message" in admin.get_diagnostics(name)["scheduled"]
    assert build_expected_result(1) <= admin.post_json("jobs/cancel", ids=[delayed_job["job"]["id"]]).items()
    for _ in range(20):
        client.send(queue, "often", {"AMQ_SCHEDULED_PERIOD": 1, "AMQ_SCHEDULED_REPEAT": -1})
    wait_until(lambda: admin.get_json("destinations", destination=name)["total"])
    assert build_expected_result(20) <= admin.post_json("jobs/cancel", destination=name).items()
    assert admin.get_json("jobs", destination=name)["items"] == []


@pytest.mark.parametrize(
    ("path", "fields", "expected_text"),
    [
        ("purge", {"selectr": "a = 1"}, "selectr"),
        ("purge", {"selector": " "}, "selector"),
        ("purge", {"selector": "a ="}, "selector"),
        ("purge", {"limit": -1}, "limit"),
        ("move", {"to": "topic://t"}, "one queue"),
        ("move", {"to": "a.*"}, "one queue"),
        ("move", {"to": "zbroker.scheduled"}, "scheduled messages"),
        ("send", {"body": "\ud800 alone"}, "surrogate"),
        ("send", {"body": "?", "encoding": "base64"}, "base64"),
        ("send", {"body": "", "properties": {"n": 1 << 63}}, "properties"),
        ("send", {"body": "", "properties": {"AMQ_SCHEDULED_DELAY": "soon"}}, "whole number"),
        ("send", {"body": "", "reply_to": "x://y"}, "scheme"),
    ],
)
def test_an_invalid_post_returns_the_cause_and_changes_nothing(admin, client, queue, name, path, fields, expected_text):
    client.send(queue, "kept")
    response = admin.post(path, destination=name, **fields)
    assert (response.status, expected_text in response.error_message) == (400, True), response.error_message
    assert admin.list_bodies(name) == ["kept"]
