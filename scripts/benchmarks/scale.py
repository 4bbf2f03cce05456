#!/usr/bin/env python3
"""Compare a broker with 100,000 queues and 10,000 connections to one with a tenth as many.

Costs are the CPU time of all the broker's processes. The two brokers alternate, so that noise affects both equally,
and each result is the median of the rounds. Requires 12,000 file descriptors (ulimit -Hn).
"""

import argparse
import itertools
import json
import resource
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import zbroker
from scripts.benchmarks import process_stats
from scripts.benchmarks.idle_clients import IdleOpenWireClient, IdleStompClient, encode_stomp_frame
from scripts.script_support import create_parser, interrupt_on_sigterm
from tests.support.broker import ZBROKER_COMMAND, RunningBroker

CONCURRENCY = 100
QUEUES_PER_CONNECTION = 10
BATCH_MESSAGES = 1000
_numbers = itertools.count()


class MeasuredBroker:
    """A broker under measurement, and the idle connections that are kept open to it."""

    def __init__(self, broker: RunningBroker) -> None:
        self.broker = broker
        self.port = broker.port
        self.open_clients: list[IdleStompClient | IdleOpenWireClient] = []

    def read_cpu_s(self) -> float:
        return process_stats.read_thread_cpu_s(self.broker.get_pids_by_role().values())

    def read_memory_mib(self) -> float:
        return process_stats.read_memory_mib(self.broker.get_pids_by_role().values())

    def open_connections(self, connect: Callable[[int], IdleStompClient | IdleOpenWireClient], count: int) -> None:
        for numbers in itertools.batched(range(count), CONCURRENCY, strict=False):
            self.open_clients += [client.wait_for_response() for client in [connect(number) for number in numbers]]

    def request_in_parallel(self, frames: list[bytes]) -> None:
        indexes = range(min(CONCURRENCY, len(frames)))
        clients = [
            IdleStompClient(self.port, f"requester-{index}").send_request(frames[index::CONCURRENCY])
            for index in indexes
        ]
        for client in clients:
            client.wait_for_response().disconnect()


@contextmanager
def run_broker() -> Iterator[MeasuredBroker]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory, RunningBroker(directory, http=True) as broker:
        target = MeasuredBroker(broker)
        try:
            yield target
        finally:
            broker.kill()  # faster than closing each connection


def build_subscribe_frame(destination: str, **headers: object) -> bytes:
    return encode_stomp_frame("SUBSCRIBE", {"id": "s", "destination": destination, "ack": "client"} | headers)


def build_send_frame(destination: str) -> bytes:
    return encode_stomp_frame("SEND", {"destination": destination, "persistent": "true"}, "x" * 100)


def build_durable_headers(number: int) -> dict[str, object]:
    return {"activemq.subscriptionName": f"d{number}"}


UNSUBSCRIBE = encode_stomp_frame("UNSUBSCRIBE", {"id": "s"})

# Operations. Each is done `count` times.


def create_queues(target: MeasuredBroker, count: int) -> None:
    IdleStompClient(target.port).send_request(
        build_send_frame(f"new.{next(_numbers)}") for _ in range(count)
    ).wait_for_response().disconnect()


def subscribe_and_unsubscribe(name: str, target: MeasuredBroker, count: int) -> None:
    frames = [
        each for _ in range(count) for each in (build_subscribe_frame(name.format(next(_numbers) % 100)), UNSUBSCRIBE)
    ]
    IdleStompClient(target.port).send_request(frames).wait_for_response().disconnect()


def subscribe_durably_and_delete(target: MeasuredBroker, count: int) -> None:
    frames = [
        build_subscribe_frame("/topic/news", **build_durable_headers(0)),
        encode_stomp_frame("UNSUBSCRIBE", {"id": "s"} | build_durable_headers(0)),
    ]
    IdleStompClient(target.port, "durable-client").send_request(frames * count).wait_for_response().disconnect()


def reconnect(name: str, target: MeasuredBroker, count: int) -> None:
    for _ in range(count):
        IdleStompClient(target.port).send_request(
            [build_subscribe_frame(name.format(next(_numbers) % 100))]
        ).wait_for_response().disconnect()


def reconnect_openwire(target: MeasuredBroker, count: int) -> None:
    for _ in range(count):
        IdleOpenWireClient(target.port).wait_for_response().disconnect()


# Populations, for `count` connections.


def add_queues(target: MeasuredBroker, count: int) -> None:
    """Send each queue one message to create it and another once all exist. Each connection consumes one queue."""
    for _ in range(2):
        target.request_in_parallel(
            [build_send_frame(f"idle.{number}") for number in range(count * QUEUES_PER_CONNECTION)]
        )
    add_subscribers("idle.{}", target, count)


def add_subscribers(name: str, target: MeasuredBroker, count: int) -> None:
    target.open_connections(
        lambda number: IdleStompClient(target.port).send_request([build_subscribe_frame(name.format(number))]), count
    )


def add_durable_subscriptions(target: MeasuredBroker, count: int) -> None:
    target.request_in_parallel(
        [build_subscribe_frame("/topic/news", id=number, **build_durable_headers(number)) for number in range(count)]
    )


def add_openwire_clients(target: MeasuredBroker, count: int) -> None:
    target.open_connections(lambda _: IdleOpenWireClient(target.port), count)


type Operation = Callable[[MeasuredBroker, int], None]


def build_subscriber_scenario(name: str) -> tuple[Operation, dict[str, Operation]]:
    return partial(add_subscribers, name), {"subscribe": partial(subscribe_and_unsubscribe, name)}


SCENARIOS: dict[str, tuple[Operation, dict[str, Operation]]] = {
    "queues": (
        add_queues,
        {
            "create a queue": create_queues,
            "subscribe": partial(subscribe_and_unsubscribe, "idle.{}"),
            "reconnect": partial(reconnect, "idle.{}"),
        },
    ),
    "one-queue": build_subscriber_scenario("shared"),
    "topics": build_subscriber_scenario("/topic/private.{}"),
    "one-topic": build_subscriber_scenario("/topic/shared"),
    "wildcards": (
        partial(add_subscribers, "/queue/private.{0}.>,/topic/private.{0}.*"),
        {"subscribe": partial(subscribe_and_unsubscribe, "/topic/private.{}.>"), "create a queue": create_queues},
    ),
    "durables": (add_durable_subscriptions, {"subscribe": subscribe_durably_and_delete}),
    "java": (add_openwire_clients, {"reconnect": reconnect_openwire}),
}


def measure_cost_us(target: MeasuredBroker, operation: Operation, count: int) -> float:
    before_s = target.read_cpu_s()
    operation(target, count)
    return (target.read_cpu_s() - before_s) / count * 1e6


def populate_broker(target: MeasuredBroker, count: int, populate: Operation) -> tuple[float, float]:
    """Return the CPU cost per connection in µs, and the maximum latency in ms of a command that needs every worker."""
    is_populated = threading.Event()

    def measure_max_latency_ms() -> float:
        probe_client, max_latency_s = IdleStompClient(target.port), 0.0
        while True:
            start_s = time.monotonic()
            probe_client.send_request([build_subscribe_frame("/topic/probe.>"), UNSUBSCRIBE]).wait_for_response()
            max_latency_s = max(max_latency_s, time.monotonic() - start_s)
            if is_populated.wait(0.05):
                return max_latency_s * 1000

    with ThreadPoolExecutor(1) as pool:
        latency_future = pool.submit(measure_max_latency_ms)
        try:
            cost = measure_cost_us(target, populate, count)
        finally:
            is_populated.set()
    return cost, latency_future.result()


def print_comparison(title: str, unit: str, small: float, large: float) -> None:
    print(f"{title:<48}{small:>12,.2f}{large:>12,.2f}  {unit:<5}{large / small:>6.2f}x", flush=True)


def measure_medians(
    rounds: int, targets: list[MeasuredBroker], measure: Callable[[MeasuredBroker], float]
) -> list[float]:
    round_results = [[measure(target) for target in targets] for _ in range(rounds)]
    return [statistics.median(values) for values in zip(*round_results, strict=True)]


def measure_steady_rate(is_persistent: bool, target: MeasuredBroker, count: int) -> float:
    """Return the rate of a consumer that is never over four batches behind."""
    with (
        zbroker.connect(target.broker.uri) as producer_connection,
        zbroker.connect(target.broker.uri) as consumer_connection,
    ):
        producer, consumer = (
            producer_connection.producer("busy", persistent=is_persistent, wait=False),
            consumer_connection.consumer("busy", ack="auto"),
        )
        sent, received, start_s = 0, 0, time.monotonic()
        while received < count:
            while sent < min(count, received + 4 * BATCH_MESSAGES):
                producer.send_batch([bytes(100)] * BATCH_MESSAGES)
                sent += BATCH_MESSAGES
            received += len(consumer.receive_batch(BATCH_MESSAGES))
        return count / (time.monotonic() - start_s)


def measure_backlog_rate(target: MeasuredBroker, count: int) -> float:
    """Return the rate with an unthrottled producer. Its backlog pages out sooner if other queues use message memory."""
    command = [*ZBROKER_COMMAND, "bench", "--uri", target.broker.uri, "--json", "-n", str(count)]
    return json.loads(subprocess.check_output(command))["per_second"]


def compare_busy_queue(large: MeasuredBroker, arguments: argparse.Namespace) -> None:
    loads = {
        "": partial(measure_steady_rate, False),
        ", persistent": partial(measure_steady_rate, True),
        ", with a backlog": measure_backlog_rate,
    }
    count = arguments.operations * 2 * BATCH_MESSAGES
    with run_broker() as empty:
        for title, load in loads.items():
            rates: dict[MeasuredBroker, list[float]] = {empty: [], large: []}

            def operation(target: MeasuredBroker, count: int, load=load, rates=rates) -> None:
                rates[target].append(load(target, count))

            costs_us = measure_medians(
                arguments.rounds, [empty, large], partial(measure_cost_us, operation=operation, count=count)
            )
            print_comparison(f"busy queue{title} (left: alone)", "µs", *costs_us)
            print_comparison("  its rate", "k/s", *[statistics.median(each) / 1000 for each in rates.values()])


def compare_restart(targets: list[MeasuredBroker], counts: list[int]) -> None:
    durations_s, costs_us = [], []
    for target, count in zip(targets, counts, strict=True):
        target.broker.kill()
        start_s = time.monotonic()
        target.broker.start()
        durations_s.append(time.monotonic() - start_s)
        costs_us.append(target.read_cpu_s() / count / QUEUES_PER_CONNECTION * 1e6)
    print_comparison("restart after kill -9", "s", *durations_s)
    print_comparison("  for each queue", "µs", *costs_us)
    print_comparison("  memory", "MiB", *[target.read_memory_mib() for target in targets])


def run_scenario(name: str, arguments: argparse.Namespace) -> None:
    populate, operations = SCENARIOS[name]
    counts = [arguments.connections // 10, arguments.connections]
    with ExitStack() as stack:
        targets = [stack.enter_context(run_broker()) for _ in counts]
        costs_us, pauses_ms = zip(
            *[populate_broker(*each, populate) for each in zip(targets, counts, strict=True)], strict=True
        )
        print_comparison(f"{name}: filling, for each connection", "µs", *costs_us)
        print_comparison(f"{name}: maximum probe latency", "ms", *pauses_ms)
        print_comparison(f"{name}: memory (PSS)", "MiB", *[target.read_memory_mib() for target in targets])
        for title, operation in operations.items():
            measure = partial(measure_cost_us, operation=operation, count=arguments.operations)
            print_comparison(f"{name}: {title}", "µs", *measure_medians(arguments.rounds, targets, measure))
        if name == "queues":
            compare_busy_queue(targets[1], arguments)
            compare_restart(targets, counts)
    for target in targets:
        target.open_clients.clear()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS, help="all, if none is named")
    parser.add_argument("--connections", type=int, default=10_000, help="connection count of the large broker")
    parser.add_argument("--operations", type=int, default=250, help="operations per round")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    interrupt_on_sigterm()
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    print(f"{'connections':<48}{arguments.connections // 10:>12,}{arguments.connections:>12,}")
    for name in arguments.scenarios or SCENARIOS:
        run_scenario(name, arguments)


if __name__ == "__main__":
    main()
