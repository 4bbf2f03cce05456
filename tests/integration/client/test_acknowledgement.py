"""No message is consumed before the application has processed it, and no lost acknowledgement goes unreported."""

import asyncio
from contextlib import nullcontext, suppress

import pytest

import zbroker
from tests.support.broker import TIMEOUT_S, wait_until
from tests.support.python_client import drain_queue, get_bodies, receive_messages
from zbroker import aio

ACK_MODES = ["individual", "cumulative", "auto"]


@pytest.fixture
def source_queue(connection, name):
    connection.producer(name).send_batch(["a", "b", "c"])
    return name


def list_unsettled_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "zbroker.client.unsettled"]


def test_default_mode_acknowledges_only_on_ack_or_a_completed_block(connection, source_queue, caplog):
    with connection.consumer(source_queue) as consumer:
        first, _, third = receive_messages(consumer, 3)
        first.ack()
        with third as entered:
            assert entered is third
    assert get_bodies(drain_queue(connection, source_queue)) == ["b"]
    assert list_unsettled_warnings(caplog) == []


@pytest.mark.parametrize("mode", ACK_MODES)
def test_failed_message_block_is_retried_then_dead_lettered_with_its_error(connection, name, mode):
    connection.producer(f"retried.{name}").send("invalid")
    consumer = connection.consumer(f"retried.{name}", ack=mode)
    for expected_count in (0, 1):
        with pytest.raises(KeyError), receive_messages(consumer, 1)[0] as message:
            raise KeyError("price")
        assert message.redeliveries == expected_count
    [dead_letter] = receive_messages(connection.consumer(f"ActiveMQ.DLQ.Queue.retried.{name}"), 1)
    assert dead_letter.properties["dlqDeliveryFailureCause"] == "KeyError: 'price'"


def test_interrupted_message_block_wakes_a_waiting_receiver(connection, name, thread_pool):
    connection.producer(name).send("a")
    consumer = connection.consumer(name)
    with pytest.raises(KeyboardInterrupt), receive_messages(consumer, 1)[0] as message:
        receive_future = thread_pool.submit(consumer.receive)
        raise KeyboardInterrupt
    assert receive_future.result(TIMEOUT_S) is message


def test_cumulative_ack_skips_a_message_whose_block_was_interrupted(connection, source_queue):
    with connection.consumer(source_queue, ack="cumulative") as consumer:
        _, second, third = receive_messages(consumer, 3)
        with suppress(KeyboardInterrupt), second:
            raise KeyboardInterrupt
        third.ack()
    assert get_bodies(drain_queue(connection, source_queue)) == ["b"]


def test_message_block_does_not_replace_its_exception_after_close(connection, source_queue):
    consumer = connection.consumer(source_queue)
    with pytest.raises(KeyError), receive_messages(consumer, 1)[0]:
        consumer.close()
        raise KeyError
    assert get_bodies(drain_queue(connection, source_queue)) == ["a", "b", "c"]


@pytest.mark.parametrize(("prefetch", "expected_event"), [(2, "filled its prefetch of 2"), (10, "closed")])
def test_consumer_that_never_settles_warns_once(connection, source_queue, caplog, prefetch, expected_event):
    with connection.consumer(source_queue, prefetch=prefetch) as consumer:
        receive_messages(consumer, 2)
        assert list_unsettled_warnings(caplog) == []
        consumer.receive(0)
        consumer.receive(0)
    [warning] = list_unsettled_warnings(caplog)
    assert expected_event in warning and "message.ack()" in warning


def test_idle_consumer_browser_and_auto_mode_do_not_warn(connection, source_queue, caplog):
    connection.consumer(source_queue).close()
    assert len(list(connection.browse(source_queue))) == 3
    assert len(drain_queue(connection, source_queue)) == 3
    assert list_unsettled_warnings(caplog) == []


def test_exception_closes_gracefully_and_marks_only_received_messages_redelivered(server, connection, source_queue):
    with pytest.raises(KeyError), zbroker.connect(server.uri) as failing_connection:
        receive_messages(failing_connection.consumer(source_queue), 1)
        failing_connection.flush()
        raise KeyError
    assert [message.redelivered for message in drain_queue(connection, source_queue)] == [True, False, False]


@pytest.mark.parametrize("mode", ACK_MODES)
@pytest.mark.parametrize("calls_ack", [False, True])
def test_rollback_returns_messages_received_in_the_block(connection, source_queue, mode, calls_ack):
    with connection.consumer(source_queue, ack=mode) as consumer:
        with pytest.raises(KeyError), connection.transaction():
            for _ in range(2):
                [message] = receive_messages(consumer, 1)
                if calls_ack:
                    message.ack()
            raise KeyError
        assert get_bodies(receive_messages(consumer, 1)) == ["a"]
    assert get_bodies(drain_queue(connection, source_queue)) == (["b", "c"] if mode == "auto" else ["a", "b", "c"])


@pytest.mark.parametrize(("mode", "expected"), [("individual", ["b", "c"]), ("auto", ["c"])])
def test_commit_consumes_only_what_the_mode_acknowledges(connection, source_queue, mode, expected):
    with suppress(KeyError), connection.consumer(source_queue, ack=mode) as consumer:
        with connection.transaction():
            receive_messages(consumer, 2)[0].ack()
        raise KeyError  # so that closing acknowledges nothing
    assert get_bodies(drain_queue(connection, source_queue)) == expected


def test_rollback_inside_an_auto_loop_returns_the_current_message(connection, source_queue):
    received = []
    for message in connection.consumer(source_queue, ack="auto"):
        received.append(message.body)
        if len(received) == 2:
            break
        with suppress(KeyError), connection.transaction():
            raise KeyError
    assert received == ["a", "a"]


def test_message_block_does_not_acknowledge_after_an_inner_rollback(connection, source_queue):
    with (
        connection.consumer(source_queue) as consumer,
        receive_messages(consumer, 1)[0] as message,
        suppress(KeyError),
        connection.transaction() as transaction,
    ):
        message.ack(transaction)
        raise KeyError
    assert get_bodies(drain_queue(connection, source_queue)) == ["a", "b", "c"]


@pytest.mark.parametrize("mode", ACK_MODES)
def test_asyncio_rollback_returns_only_messages_received_in_its_block(server, connection, source_queue, mode):
    async def main():
        async with aio.connect(server.uri) as async_connection:
            consumer = await async_connection.consumer(source_queue, ack=mode)
            has_begun = asyncio.Event()

            async def consume_outside_transaction():
                await has_begun.wait()
                (await consumer.receive(TIMEOUT_S)).ack()

            other_task = asyncio.create_task(consume_outside_transaction())
            with suppress(KeyError):
                async with async_connection.transaction():
                    has_begun.set()
                    await other_task
                    with await asyncio.create_task(consumer.receive(TIMEOUT_S)):
                        pass
                    raise KeyError

    asyncio.run(main())
    assert get_bodies(drain_queue(connection, source_queue)) == ["b", "c"]


@pytest.mark.parametrize("settle", ["ack", "nack"])
@pytest.mark.parametrize("report_method", ["flush", "close"])
def test_settling_a_message_from_a_lost_connection_is_reported_once(proxy, source_queue, settle, report_method):
    with zbroker.connect(f"failover:({proxy.uri})") as connection:
        [message] = receive_messages(connection.consumer(source_queue), 1)
        proxy.close_connections()
        connection.flush()
        getattr(message, settle)()
        with pytest.raises(zbroker.AcknowledgementLostError, match="1 acknowledgement"):
            getattr(connection, report_method)()


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_reconnect_reports_only_unconfirmed_acknowledgements(proxy, source_queue, is_confirmed):
    with zbroker.connect(f"failover:({proxy.uri})") as connection:
        [message] = receive_messages(connection.consumer(source_queue), 1)
        if not is_confirmed:
            proxy.drop_responses()
        message.ack()
        if is_confirmed:
            connection.flush()
        proxy.close_connections()
        with nullcontext() if is_confirmed else pytest.raises(zbroker.AcknowledgementLostError):
            connection.flush()


def test_acknowledgements_are_confirmed_without_flush(proxy, source_queue):
    with zbroker.connect(f"failover:({proxy.uri})") as connection:
        receive_messages(connection.consumer(source_queue), 1)[0].ack()
        wait_until(lambda: connection._state.channels[0]._confirmed_settlement_count == 1)
        proxy.close_connections()
        connection.flush()


@pytest.mark.parametrize(("options", "expected_s"), [({}, 20), ({"time_to_live": 60}, 60)])
def test_request_expires_at_its_timeout(connection, name, thread_pool, options, expected_s):
    request_future = thread_pool.submit(connection.request, name, "charge", timeout=20, **options)
    with receive_messages(connection.consumer(name), 1)[0] as request:
        connection.reply(request, "done")
    assert request.expires - request.timestamp == pytest.approx(expected_s)
    assert request_future.result(TIMEOUT_S).body == "done"


@pytest.mark.parametrize("prefetch", [0, 2, 1000])
def test_retry_keeps_the_order_of_its_group(connection, name, prefetch):
    producer = connection.producer(f"retried.{name}")
    for index in range(5):
        for group in "ab":
            producer.send(f"{group}{index}", group=group)
    consumer = connection.consumer(f"retried.{name}", prefetch=prefetch)
    receive_messages(consumer, 1)[0].nack()
    processed = []
    for _ in range(10):
        with receive_messages(consumer, 1)[0] as message:
            processed.append(message.body)
    connection.flush()
    assert sorted(processed, key=lambda body: body[0]) == [f"{group}{index}" for group in "ab" for index in range(5)]
    assert consumer.receive(0) is None


@pytest.mark.parametrize("prefetch", [0, 1000])
def test_retry_revokes_messages_of_its_group_that_a_rollback_returned(connection, name, prefetch):
    connection.producer(f"retried.{name}", group="order").send_batch(["a", "b", "c", "d"])
    consumer = connection.consumer(f"retried.{name}", prefetch=prefetch)
    with suppress(KeyError), connection.transaction():
        receive_messages(consumer, 3)
        raise KeyError
    receive_messages(consumer, 1)[0].nack()
    processed = []
    for _ in range(4):
        with receive_messages(consumer, 1)[0] as message:
            processed.append((message.body, message.redelivered))
    connection.flush()
    assert processed == [("a", True), ("b", True), ("c", True), ("d", False)]
    assert consumer.receive(0) is None


def test_retry_does_not_revoke_a_message_that_is_being_processed(connection, name):
    connection.producer(f"retried.{name}", group="order").send_batch(["a", "b", "c"])
    consumer = connection.consumer(f"retried.{name}")
    first, second = receive_messages(consumer, 2)
    first.nack()
    second.ack()
    connection.flush()
    assert get_bodies(receive_messages(consumer, 2)) == ["a", "c"]
