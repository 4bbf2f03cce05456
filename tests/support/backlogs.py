"""Builds and drains numbered backlogs on a simulated broker with little memory."""

from tests.support.session_client import SessionClient
from tests.support.simulator import Simulator
from zbroker.config.settings import Settings, UsageSettings
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat

KIB = 1024
MIB = 1024 * KIB
DAY_MS = 86_400_000
DEAD_LETTER_QUEUE = "queue://ActiveMQ.DLQ"


def create_simulator(seed, **usage):
    return Simulator(seed, Settings(usage=UsageSettings(memory_bytes=MIB, disk_alarm_free_bytes=0, **usage)))


def build_message(client, destination, number, *, is_persistent=True, time_to_live_ms=0, delay_ms=0, size_bytes=KIB):
    envelope = Envelope(
        parse_destination(destination), f"{client.connection_id}:1:1", MessageFormat.STOMP, BodyKind.TEXT, is_persistent
    )
    if delay_ms:
        envelope.raw_properties = f"AMQ_SCHEDULED_DELAY:{delay_ms}\n".encode()
    now_ms = client.simulator.workers[0].run_queue.runtime.now_ms()
    expires_ms = now_ms + time_to_live_ms if time_to_live_ms else 0
    return Message(envelope, number + 1, now_ms, expires_ms, str(number).encode().ljust(size_bytes))


def send_messages(client, messages):
    producer = client.session.create_producer("producer")
    for index, message in enumerate(messages):
        producer.send([message], None, None)
        if index % 50 == 49:
            client.simulator.run_for(20)
    client.simulator.run_for(100)


def consume_numbers(simulator, queue):
    client = SessionClient(simulator).subscribe(queue)
    numbers = []
    while (delivery := client.receive()) is not None:
        numbers.append(int(delivery.message.body))
        client.session.acknowledge(delivery, None)
    return numbers
