#!/usr/bin/env python3
"""Measure the broker under a deep backlog. Each case prints its results and their targets.

    scripts/benchmarks/backlog.py all --messages 1000000
    scripts/benchmarks/backlog.py persistent transient topic    10 million messages each; needs 11 GB of disk

The ZBROKER environment variable overrides the command that runs zbroker. The exit status is 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from scripts.benchmarks.backlog_load import PERSISTENT, SIZE_BYTES, BatchStompClient
from scripts.benchmarks.brokers import Broker
from scripts.script_support import create_parser, interrupt_on_sigterm
from tests.support.paths import REPOSITORY_ROOT

QUEUE = "/queue/backlog"
PART_COUNT = 10
SMALL_QUEUE_XML = """<broker><destinationPolicy><policyMap><policyEntries>
<policyEntry queue=">" memoryLimit="1mb"><pendingQueuePolicy><vmQueueCursor/></pendingQueuePolicy></policyEntry>
</policyEntries></policyMap></destinationPolicy></broker>"""

missed_targets: list[str] = []


def report_metric(
    label: str, value: float, unit: str, maximum: float | None = None, minimum: float | None = None
) -> None:
    target = "" if maximum is None else f"at most {maximum:,}"
    target = target if minimum is None else f"at least {minimum:,}"
    is_met = (maximum is None or value <= maximum) and (minimum is None or value >= minimum)
    if not is_met:
        missed_targets.append(label)
    formatted_value = f"{value:,.{2 if value < 100 else 0}f}"
    print(f"  {label:<52}{formatted_value:>12} {unit:<6}{target:<18}{'' if is_met else 'MISSED'}".rstrip(), flush=True)


@contextmanager
def run_broker(arguments: argparse.Namespace, config: str = "") -> Iterator[Broker]:
    with tempfile.TemporaryDirectory(prefix="zbroker-backlog-") as directory:
        options = ["-w", str(arguments.workers)] if arguments.workers else []
        if config:
            Path(directory, "activemq.xml").write_text(config)
            options += ["-c", f"{directory}/activemq.xml"]
        with Broker("zbroker", Path(directory), *options) as broker:
            yield broker


@contextmanager
def monitor_memory(broker: Broker, label: str) -> Iterator[None]:
    samples, done = [], threading.Event()

    def sample_memory() -> None:
        while not done.wait(0.5):
            samples.append(broker.read_memory_mib())

    sampler_thread = threading.Thread(target=sample_memory, daemon=True)
    sampler_thread.start()
    try:
        yield
    finally:
        done.set()
        sampler_thread.join()
    report_metric(
        f"peak memory of all processes, {label}", max([*samples, broker.read_memory_mib()]), "MiB", maximum=400
    )


def report_rate(label: str, count: int, timestamps_s: list[float], minimum: int | None = None) -> None:
    """`timestamps_s` has the start, and the end of each tenth. Medians exclude occasional disk stalls."""
    durations_s = [end - start for start, end in pairwise(timestamps_s)]
    report_metric(label, count / sum(durations_s), "msg/s", minimum=minimum)
    late_s, early_s = statistics.median(durations_s[-3:]), statistics.median(durations_s[1:4])
    report_metric("  time per message, ratio of late to early", late_s / early_s, "x", maximum=1.5)


def fill_destination(broker: Broker, destination: str, count: int, headers: str) -> None:
    with BatchStompClient(broker.stomp_port) as client, monitor_memory(broker, "filling"):
        timestamps_s = [time.monotonic()]
        for part in range(PART_COUNT):
            client.send_confirmed(
                destination, range(count * part // PART_COUNT, count * (part + 1) // PART_COUNT), headers
            )
            timestamps_s.append(time.monotonic())
        report_rate(f"{count:,} messages of 1 KiB sent", count, timestamps_s)


def drain_destination(broker: Broker, client: BatchStompClient, count: int) -> None:
    timestamps_s = [time.monotonic()]

    def record_progress(received: int) -> None:
        while received * PART_COUNT >= count * len(timestamps_s):
            timestamps_s.append(time.monotonic())

    with monitor_memory(broker, "draining"):
        client.consume(range(count), record_progress)
        report_rate("drained in order", count, timestamps_s, minimum=200_000)


def measure_persistent(arguments: argparse.Namespace) -> None:
    with run_broker(arguments) as broker:
        fill_destination(broker, QUEUE, arguments.messages, PERSISTENT)
        broker.kill()
        start_s = time.monotonic()
        with BatchStompClient(broker.start().stomp_port) as client:
            client.subscribe(QUEUE)
            client.wait_for_message()
            report_metric("first message after kill -9", time.monotonic() - start_s, "s", maximum=3)
            drain_destination(broker, client, arguments.messages)


def measure_transient(arguments: argparse.Namespace) -> None:
    with run_broker(arguments) as broker, BatchStompClient(broker.stomp_port) as client:
        fill_destination(broker, QUEUE, arguments.messages, "")
        client.subscribe(QUEUE)
        drain_destination(broker, client, arguments.messages)


def measure_topic(arguments: argparse.Namespace) -> None:
    with run_broker(arguments) as broker, BatchStompClient(broker.stomp_port) as stalled:
        stalled.subscribe("/topic/backlog")
        fill_destination(broker, "/topic/backlog", arguments.messages, "")
        drain_destination(broker, stalled, arguments.messages)


def measure_scheduled(arguments: argparse.Namespace) -> None:
    with run_broker(arguments) as broker, BatchStompClient(broker.stomp_port) as client:
        fill_destination(
            broker, QUEUE, min(arguments.messages, 1_000_000), PERSISTENT + "AMQ_SCHEDULED_DELAY:3600000\n"
        )
        client.subscribe(QUEUE)
        start_s = time.monotonic()
        with BatchStompClient(broker.stomp_port) as sender:
            sender.send_confirmed(QUEUE, range(1), PERSISTENT + "AMQ_SCHEDULED_DELAY:100\n")
        client.consume(range(1))
        report_metric("one more, delayed by 0.1 s, arrives after", time.monotonic() - start_s, "s", maximum=1)


def measure_selector(arguments: argparse.Namespace) -> None:
    with run_broker(arguments) as broker, BatchStompClient(broker.stomp_port) as client:
        client.send(QUEUE, range(1_000_000), PERSISTENT + "color:grey\n")
        client.send_confirmed(QUEUE, range(1), PERSISTENT + "color:red\n")
        with monitor_memory(broker, "searching"):
            start_s = time.monotonic()
            client.subscribe(QUEUE, "selector:color = 'red'\n")
            client.consume(range(1))
            report_metric("the match behind 1,000,000 stored messages", time.monotonic() - start_s, "s", maximum=30)


def measure_deadlock(arguments: argparse.Namespace) -> None:
    with run_broker(arguments, SMALL_QUEUE_XML) as broker, BatchStompClient(broker.stomp_port) as client:
        client.subscribe(QUEUE)
        start_s = time.monotonic()
        client.send(QUEUE, range(300), size_bytes=10_000)
        client.consume(range(300))
        report_metric("3 MB sent and consumed on one connection", time.monotonic() - start_s, "s", maximum=10)
        report_metric("blocks logged", (broker.directory / "broker.log").read_text().count("is blocked"), "", 1, 1)


def read_disk_usage_mib(broker: Broker) -> float:
    total_bytes = 0
    for path in (broker.directory / "data").rglob("*"):
        with suppress(FileNotFoundError):
            total_bytes += path.stat().st_blocks * 512
    return total_bytes / (1 << 20)


def measure_p99_us(client: BatchStompClient, seconds: float) -> float:
    """Return the p99 latency of confirmed persistent sends, 1 ms apart."""
    latencies, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.001)
        start_s = time.perf_counter()
        client.send_confirmed("/queue/probe", range(1), PERSISTENT)
        latencies.append(time.perf_counter() - start_s)
    return statistics.quantiles(latencies, n=100)[98] * 1e6


def measure_compaction(arguments: argparse.Namespace) -> None:
    messages_per_part = 10_000_000 // SIZE_BYTES
    with (
        run_broker(arguments) as broker,
        BatchStompClient(broker.stomp_port) as client,
        BatchStompClient(broker.stomp_port) as probe,
    ):
        for part in range(60):
            client.send(QUEUE, range(part * messages_per_part, (part + 1) * messages_per_part), PERSISTENT)
            client.send_confirmed("/queue/unread", range(part, part + 1), PERSISTENT)
        report_metric("disk before consuming", read_disk_usage_mib(broker), "MiB")
        before_us = statistics.median(measure_p99_us(probe, 2) for _ in range(3))
        client.subscribe(QUEUE)
        client.consume(range(60 * messages_per_part))
        report_metric("disk when the last is consumed", read_disk_usage_mib(broker), "MiB")
        start_s, during_us = time.monotonic(), [measure_p99_us(probe, 2)]
        while read_disk_usage_mib(broker) >= 200 and time.monotonic() - start_s < 45:
            during_us.append(measure_p99_us(probe, 2))
        report_metric("disk afterwards", read_disk_usage_mib(broker), "MiB", maximum=200)
        report_metric("reached within", time.monotonic() - start_s, "s", maximum=45)
        report_metric("p99 send latency before", before_us, "us")
        report_metric("p99 in the worst 2 s of compaction, as a ratio", max(during_us) / before_us, "x", maximum=2)
        with BatchStompClient(broker.stomp_port) as reader:
            reader.subscribe("/queue/unread")
            reader.consume(range(60))


def run_tests(label: str, path: str, **environment: str) -> None:
    command = [sys.executable, "-m", "pytest", "-q", path]
    result = subprocess.run(
        command, cwd=REPOSITORY_ROOT, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    print(f"  {label}: {result.stdout.strip().rpartition('\n')[2] or result.stderr.strip()}")
    if result.returncode or "skipped" in result.stdout:
        missed_targets.append(label)


CASES: dict[str, Callable[[argparse.Namespace], None]] = {
    **{
        case.__name__.removeprefix("measure_"): case
        for case in (
            measure_persistent,
            measure_transient,
            measure_topic,
            measure_scheduled,
            measure_selector,
            measure_deadlock,
            measure_compaction,
        )
    },
    "power-loss": lambda _: run_tests(
        "1,000 seeds", "tests/simulation/store/test_power_loss.py", POWER_LOSS_RUNS="1000"
    ),
    "full-disk": lambda _: run_tests(
        "on a tmpfs, which needs permission to mount", "tests/integration/queue/flow_control/test_full_disk.py"
    ),
}


def main() -> int:
    parser = create_parser(__doc__)
    parser.add_argument("cases", nargs="+", choices=["all", *CASES])
    parser.add_argument("--messages", type=int, default=10_000_000, help="backlog depth")
    parser.add_argument("-w", "--workers", type=int, help="default: the broker's default")
    arguments = parser.parse_args()
    interrupt_on_sigterm()
    for name in CASES if "all" in arguments.cases else arguments.cases:
        print(name, flush=True)
        CASES[name](arguments)
    return 1 if missed_targets else 0


if __name__ == "__main__":
    sys.exit(main())
