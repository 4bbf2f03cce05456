"""The findings of `/api/why`, against a real broker."""

import zbroker
from tests.support.admin import AdminBroker
from tests.support.broker import wait_until
from tests.support.flow_control import encode_send_frames, send_numbered_messages, start_thread

PREFETCH_ONE = {"activemq.prefetchSize": 1}


def create_consumer(admin, client_id, destination, headers=None):
    consumer = admin.stomp.connect({"client-id": client_id})
    consumer.subscribe(destination, headers, ack="client-individual")
    return consumer


def test_why_reports_ok_no_consumer_and_paused(admin, client, queue, name):
    client.send(queue, "a")
    assert list(admin.get_diagnostics(name)) == ["no-consumer"]
    consumer = admin.stomp.create_consumer(queue)
    consumer.receive()
    assert list(admin.get_diagnostics(name)) == ["ok"]
    admin.post_json("pause", destination=name)
    client.send(queue, "b")
    assert list(admin.get_diagnostics(name)) == ["paused"]


def test_a_not_found_error_suggests_the_other_destination_kind(admin, client, queue, name):
    client.send(queue, "a")
    assert admin.get("why", destination=f"topic://{name}").error_message.endswith(f"but queue://{name} does")
    assert admin.get_json("destinations", destination=f"topic://{name}")["total"] == 0


def test_why_reports_the_consumer_whose_prefetch_is_full(admin, client, queue, name):
    client.send_all(queue, list("abc"))
    create_consumer(admin, name, queue, {"activemq.prefetchSize": 2}).receive_messages(2)
    [(code, text)] = admin.get_diagnostics(name).items()
    assert (code, f'client id "{name}"' in text, "has 2 unacknowledged" in text) == ("prefetch-full", True, True)


def test_why_reports_a_prefetch_filled_by_another_queue(admin, client, queue, name):
    client.send(f"{queue}.first", "a")
    create_consumer(admin, name, f"{queue}.>", PREFETCH_ONE).receive()
    client.send(f"{queue}.second", "b")
    assert "(1 of other queues)" in admin.get_diagnostics(f"{name}.second")["prefetch-full"]
    assert "has 1 unacknowledged message" in admin.get_diagnostics(f"{name}.first")["held"]


def test_why_reports_the_selector_that_matches_nothing(admin, client, queue, name):
    client.send_all(queue, list("abc"), {"region": "us"})
    create_consumer(admin, name, queue, {"selector": "region = 'eu'"})
    [(code, text)] = admin.get_diagnostics(name).items()
    assert (code, "any of the 3 waiting" in text, "only \"region = 'eu'\"" in text) == ("selector", True, True)


def test_why_reports_the_group_owner_and_not_the_idle_consumer(admin, client, queue, name):
    client.send_all(queue, list("abc"), {"JMSXGroupID": "cart-7"})
    create_consumer(admin, f"owner{name}", queue, PREFETCH_ONE).receive()
    create_consumer(admin, f"idle{name}", queue)
    findings = admin.get_diagnostics(name)
    assert set(findings) == {"group", "prefetch-full"}
    assert '"cart-7"' in findings["group"]
    assert all(f"owner{name}" in text and f"idle{name}" not in text for text in findings.values())


def test_why_reports_the_exclusive_consumer_and_its_selector(admin, client, queue, name):
    create_consumer(admin, f"exclusive{name}", queue, {"activemq.exclusive": "true", "selector": "n = '1'"})
    create_consumer(admin, f"idle{name}", queue)
    client.send(queue, "a")
    findings = admin.get_diagnostics(name)
    assert set(findings) == {"exclusive", "selector"}
    assert all(f"exclusive{name}" in text for text in findings.values())


def test_why_reports_an_open_transaction_with_its_sends_and_acknowledgements(admin, client, queue, name):
    client.send(queue, "a")
    consumer = create_consumer(admin, name, queue)
    message = consumer.receive()
    transaction = consumer.begin("batch-9")
    consumer.ack(message, transaction)
    consumer.send_all(queue, ["b", "c"], transaction)
    text = admin.get_diagnostics(name)["transaction"]
    assert '"batch-9"' in text
    assert "2 messages sent to this destination and 1 message consumed from this destination" in text


def test_why_reports_the_limit_and_the_blocked_producer(admin, name):
    producer = admin.stomp.connect({"client-id": name})
    producer.send(f"/queue/small.{name}", "x" * 30_000)
    wait_until(lambda: admin.get_destination_stats(f"small.{name}")["blocked"])
    producer.write(encode_send_frames(f"/queue/small.{name}", range(3), 10))
    [connection] = wait_until(lambda: admin.get_json("connections", state="blocked", filter=name)["items"])
    findings = admin.get_diagnostics(f"small.{name}")
    assert "memory limit of 20,000 bytes" in findings["limit"]
    assert connection["id"] in findings["producer-blocked"]
    admin.post_json("purge", destination=f"small.{name}")
    wait_until(lambda: admin.get_destination_stats(f"small.{name}")["depth"] == 3)
    assert admin.get_json("connections", filter=name)["items"][0]["state"] == "running"


def test_why_on_a_topic_reports_the_subscriber_that_does_not_read(admin, client, name):
    subscriber = admin.stomp.connect({"client-id": name})
    subscriber.subscribe(f"/topic/small.{name}")
    sender_thread = start_thread(send_numbered_messages, client, f"/topic/small.{name}", range(600), 32_000)
    findings = wait_until(
        lambda: (
            {"producer-blocked", "limit", "not-reading"}
            <= set(current_findings := admin.get_diagnostics(f"topic://small.{name}"))
            and current_findings
        )
    )
    assert name in findings["not-reading"]
    subscriber.close_socket()
    sender_thread.join()


def test_why_on_a_topic_reports_the_durable_subscriber_that_is_offline(admin, client, topic, name):
    create_consumer(admin, name, topic, {"activemq.subscriptionName": "s"}).disconnect()
    client.send(topic, "a", {"persistent": "true"})
    assert admin.get_diagnostics(f"topic://{name}")["no-consumer"].startswith(
        f"subscription://{name}/s: The subscriber"
    )
    admin.post_json("delete", destination=f"subscription://{name}/s")
    assert list(admin.get_diagnostics(f"topic://{name}")) == ["no-subscription"]


def test_why_on_a_subscription_reports_a_blocked_producer_of_any_worker(admin, name):
    create_consumer(admin, name, f"/topic/small.{name}", PREFETCH_ONE)
    [subscription] = admin.get_json("subscriptions", destination=f"topic://small.{name}")["items"]
    admin.post_json("send", destination=f"topic://small.{name}", body="x" * 300_000)
    wait_until(lambda: admin.get_destination_stats(f"topic://small.{name}")["blocked"])
    for number in range(4):
        producer = admin.stomp.connect()
        producer.send(f"/queue/{name}.{number}")  # pins the connection to that queue's worker
        producer.write(encode_send_frames(f"/topic/small.{name}", [number], 10))
    wait_until(lambda: "Blocked producers: 4" in admin.get_json("why", destination=subscription["name"])["summary"])


def test_why_reports_a_consumer_without_a_pull_request(admin, client, queue, name):
    client.send(queue, "a")
    with zbroker.connect(admin.uri) as connection:
        connection.consumer(name, prefetch=0)
        assert list(admin.get_diagnostics(name)) == ["not-pulling"]


def test_why_reports_the_targets_of_a_composite(admin):
    assert "queue://fork.copy, and keeps a copy" in admin.get_diagnostics("individual.fork")["composite"]


def test_why_reports_a_broker_wide_alarm(tmp_path):
    with AdminBroker(tmp_path, 1, f"destinations = ['q']\n[usage]\ndisk_alarm_free_bytes = {1 << 55}") as admin:
        assert "Persistent sends to this broker are blocked" in wait_until(
            lambda: admin.get_diagnostics("q").get("alarm")
        )
        assert 'zbroker_alarm{kind="store"} 1' in admin.request("GET", "/metrics").body.decode()


def test_why_reports_the_bridge(tmp_path):
    remote = AdminBroker(tmp_path / "remote", workers=1, name="remote")
    with remote, AdminBroker(tmp_path / "local", workers=2, arguments=["--network", f"static:({remote.uri})"]) as local:
        wait_until(lambda: [row for row in local.get_json("bridges")["items"] if row["state"] == "up"])
        local.post_json("send", destination="q", body="a")
        assert '"remote" reaches no consumer' in local.get_diagnostics("q")["network"]
        remote.stomp.create_consumer("/queue/q", {"selector": "n = '1'"})
        assert 'link to broker "remote"' in wait_until(lambda: local.get_diagnostics("q").get("selector"))
        assert 'zbroker_network_links{broker="remote"} 1' in local.request("GET", "/metrics").body.decode()
        assert "is up" in local.post("network/forget", broker="remote").error_message
        assert local.post("network/forget", broker="other").status == 404
        remote.stop()
        wait_until(lambda: [row["state"] for row in local.get_json("bridges")["items"]] == ["connecting"])
        assert remote.uri in local.get_diagnostics("q")["bridge-down"]
