"""Ring buffers and the spin backoff. The rings are small, so that they wrap and fill often."""

import mmap
import random

import pytest

from tests.support.broker import TIMEOUT_S
from tests.support.vm import run_python_program
from zbroker.transport.ring import COUNTERS_BYTES, READABLE, WRITABLE, RingBufferPair
from zbroker.transport.shared_memory import get_fence_semaphore
from zbroker.transport.spin_budget import MAX_SPIN_S, SpinBudget

RING_BYTES = 256


class RingEndpoints:
    """Both sides of one pair of rings. `woken` records each wakeup."""

    def __init__(self):
        self.memory = memoryview(mmap.mmap(-1, COUNTERS_BYTES + 2 * RING_BYTES))
        self.woken = []
        self.client = RingBufferPair(self.memory, False, get_fence_semaphore(), lambda: self.woken.append("broker"))
        self.broker = self.create_broker_side()

    def create_broker_side(self):
        return RingBufferPair(self.memory, True, get_fence_semaphore(), lambda: self.woken.append("client"))


@pytest.mark.parametrize("initial_counter", [0, (1 << 60) - 1000])
def test_bytes_are_read_in_order_across_changes_of_worker(initial_counter):
    endpoints, random_source = RingEndpoints(), random.Random(1)
    words = endpoints.memory.cast("Q")
    words[0] = words[64] = initial_counter
    client = RingBufferPair(endpoints.memory, False, get_fence_semaphore(), list)
    sent = received = b""
    for _ in range(500):
        chunks = [random_source.randbytes(random_source.randrange(150)) for _ in range(random_source.randrange(4))]
        sent += b"".join(chunks)[: client.write(chunks)]
        if random_source.random() < 0.6:
            received += endpoints.create_broker_side().read()
    assert received + endpoints.create_broker_side().read() == sent
    assert len(sent) > 100 * RING_BYTES


def test_sleeper_is_woken_once_and_only_for_its_awaited_event():
    endpoints = RingEndpoints()
    endpoints.client.write([b"unannounced"])
    assert not endpoints.broker.prepare_sleep(READABLE)
    endpoints.broker.read()
    assert endpoints.broker.prepare_sleep(READABLE)
    assert endpoints.client.write([b"a"]) + endpoints.client.write([bytes(RING_BYTES)]) == RING_BYTES
    assert endpoints.woken == ["broker"]
    assert endpoints.client.prepare_sleep(WRITABLE)
    endpoints.broker.write([b"data"])
    assert endpoints.woken == ["broker"]
    endpoints.broker.read()
    assert endpoints.woken == ["broker", "client"]


@pytest.mark.parametrize("count", [RING_BYTES + 1, 1 << 59, 1 << 60, (1 << 64) - 1])
def test_out_of_range_counters_are_rejected(count):
    endpoints = RingEndpoints()
    words = endpoints.memory.cast("Q")
    words[0] = words[16] = count
    with pytest.raises(OSError, match="overwritten"):
        endpoints.broker.read()
    with pytest.raises(OSError, match="overwritten"):
        endpoints.broker.write([b"x"])


STRESS_PROGRAM = """
    import mmap, os, random, socket
    from zbroker.transport.ring import COUNTERS_BYTES, READABLE, WRITABLE, RingBufferPair
    from zbroker.transport.shared_memory import get_fence_semaphore

    total, timeout_s = int(sys.argv[1]), int(sys.argv[2])
    memory, endpoints = memoryview(mmap.mmap(-1, COUNTERS_BYTES + 2 * 256)), socket.socketpair()
    child = os.fork()
    endpoint = endpoints[bool(child)]
    endpoint.settimeout(timeout_s)  # a lost wake-up shows as this timeout
    rings = RingBufferPair(memory, bool(child), get_fence_semaphore(), lambda: endpoint.send(b"."))
    period, random_source = 1009, random.Random(bool(child))
    pattern = random.Random(0).randbytes(period) * 2
    sent = received = 0
    while sent < total or received < total:
        events = (READABLE if received < total else 0) | (WRITABLE if sent < total else 0)
        if not any(rings.is_ready(events) for _ in range(random_source.randrange(40))) and rings.prepare_sleep(events):
            endpoint.recv(4096)
        sent += rings.write([pattern[sent % period :][: min(random_source.randrange(300), total - sent)]])
        data = rings.read()
        assert data == pattern[received % period :][: len(data)]
        received += len(data)
    if child:
        print(os.wait()[1])
"""


def test_two_processes_lose_no_byte_and_no_wake_up():
    with run_python_program(STRESS_PROGRAM, 3_000_000, TIMEOUT_S) as process:
        assert process.stdout.read() == "0\n"


def test_spins_that_fail_take_under_two_percent_of_the_time():
    budget, now_s, wasted_s = SpinBudget(), 0.0, 0.0
    while now_s < 10:
        if budget.can_spin(now_s):
            budget.record_spin(now_s, now_s + 2 * MAX_SPIN_S)
            wasted_s += 2 * MAX_SPIN_S
        now_s += 2 * MAX_SPIN_S
    assert 0 < wasted_s < 0.02 * now_s


def test_preempted_spin_causes_the_maximum_backoff():
    budget = SpinBudget()
    budget.record_spin(0.0, 0.003)
    assert not budget.can_spin(0.15)
    assert budget.can_spin(0.3)
