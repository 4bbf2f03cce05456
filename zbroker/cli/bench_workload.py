"""The workloads of `zbroker bench`. For throughput, each producer runs in its own process."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import click
from multiprocess import get_context

import zbroker

_TIMEOUT_S = 30


class Workload(NamedTuple):
    """The parameters of one benchmark run."""

    uri: str
    message_count: int
    body_bytes: int
    is_persistent: bool
    is_sync: bool
    has_properties: bool
    uses_asyncio: bool
    producer_count: int

    def generate_properties(self, message_count: int) -> Iterator[dict[str, Any] | None]:
        if self.has_properties:
            return ({"order": index, "region": "eu"} for index in range(message_count))
        return repeat(None, message_count)


def run_benchmark(connection: zbroker.Connection, workload: Workload, measures_latency: bool) -> dict[str, float]:
    queue = f"zbroker.bench.{os.urandom(6).hex()}"
    connection.create_destination(queue)
    try:
        with connection.consumer(queue) as consumer:  # a trial message raises any rejection in this process
            connection.producer(queue).send(bytes(workload.body_bytes), persistent=workload.is_persistent, wait=True)
            if (message := consumer.receive(_TIMEOUT_S)) is not None:
                message.ack()
        return _measure_latency(workload, queue) if measures_latency else _measure_throughput(workload, queue)
    finally:
        with suppress(zbroker.ConnectionFailedError):  # the measurement reports this error
            connection.delete_destination(queue)


def _measure_latency(workload: Workload, queue: str) -> dict[str, float]:
    body = bytes(workload.body_bytes)
    latencies_s: list[float] = []
    with zbroker.connect(workload.uri) as connection:
        consumer = connection.consumer(queue)
        producer = connection.producer(queue, persistent=workload.is_persistent, wait=workload.is_sync)
        for properties in workload.generate_properties(workload.message_count):
            start_s = perf_counter()
            producer.send(body, properties)
            message = consumer.receive(_TIMEOUT_S)
            if message is None:
                raise _build_stall_error(len(latencies_s), workload)
            latencies_s.append(perf_counter() - start_s)
            message.ack()
    latencies_s.sort()
    median_s, p99_s = latencies_s[len(latencies_s) // 2], latencies_s[len(latencies_s) * 99 // 100]
    return {"messages": workload.message_count, "median_us": median_s * 1e6, "p99_us": p99_s * 1e6}


def _measure_throughput(workload: Workload, queue: str) -> dict[str, float]:
    context = get_context("spawn")  # fork is unsafe, since this process has threads
    start_barrier = context.Barrier(workload.producer_count + 1)
    message_counts = [
        len(range(index, workload.message_count, workload.producer_count)) for index in range(workload.producer_count)
    ]
    producers = [
        context.Process(target=_run_producer, args=(workload, queue, message_count, start_barrier), daemon=True)
        for message_count in message_counts
    ]
    for producer in producers:
        producer.start()
    try:
        elapsed_s = (
            asyncio.run(_run_async_consumer(workload, queue, start_barrier))
            if workload.uses_asyncio
            else _run_consumer(workload, queue, start_barrier)
        )
        for producer in producers:
            producer.join(_TIMEOUT_S)
    finally:
        for producer in producers:
            producer.kill()
    messages_per_second = workload.message_count / elapsed_s
    return {
        "messages": workload.message_count,
        "seconds": elapsed_s,
        "per_second": messages_per_second,
        "mib_per_second": messages_per_second * workload.body_bytes / (1 << 20),
    }


def _run_producer(workload: Workload, queue: str, message_count: int, start_barrier: Any) -> None:
    body = bytes(workload.body_bytes)

    async def produce_async() -> None:
        async with zbroker.aio.connect(workload.uri) as connection:
            producer = connection.producer(queue, persistent=workload.is_persistent, wait=workload.is_sync)
            for properties in workload.generate_properties(message_count):
                await producer.send(body, properties)

    start_barrier.wait(_TIMEOUT_S)
    try:
        if workload.uses_asyncio:
            asyncio.run(produce_async())
        else:
            with zbroker.connect(workload.uri) as connection:
                producer = connection.producer(queue, persistent=workload.is_persistent, wait=workload.is_sync)
                for properties in workload.generate_properties(message_count):
                    producer.send(body, properties)
    except zbroker.BrokerError as error:
        raise SystemExit(f"a producer failed: {error}") from None


def _run_consumer(workload: Workload, queue: str, start_barrier: Any) -> float:
    with zbroker.connect(workload.uri) as connection:
        consumer = connection.consumer(queue)
        start_barrier.wait(_TIMEOUT_S)
        start_s = monotonic()
        for received_count in range(workload.message_count):
            message = consumer.receive(_TIMEOUT_S)
            if message is None or (workload.has_properties and not message.properties):
                raise _build_stall_error(received_count, workload)
            message.ack()
    return monotonic() - start_s


async def _run_async_consumer(workload: Workload, queue: str, start_barrier: Any) -> float:
    async with zbroker.aio.connect(workload.uri) as connection:
        consumer = await connection.consumer(queue)
        start_barrier.wait(_TIMEOUT_S)
        start_s = monotonic()
        for received_count in range(workload.message_count):
            message = await consumer.receive(_TIMEOUT_S)
            if message is None or (workload.has_properties and not message.properties):
                raise _build_stall_error(received_count, workload)
            message.ack()
    return monotonic() - start_s


def _build_stall_error(received_count: int, workload: Workload) -> click.ClickException:
    return click.ClickException(
        f"only {received_count:,} of {workload.message_count:,} messages arrived; see the broker's log"
    )
