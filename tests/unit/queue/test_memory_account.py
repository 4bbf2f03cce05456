"""Charges and reservations of the memory account, and their effect on queues."""

from tests.support.openwire_client import InMemoryBroker
from zbroker.config.settings import UsageSettings

MIB = 1 << 20


def create_worker():
    return InMemoryBroker(usage=UsageSettings(memory_bytes=16 * MIB, disk_alarm_free_bytes=0)).worker


def test_charges_are_part_of_the_usage():
    memory = create_worker().shard.memory
    memory.account.charge(100)
    assert memory.get_usage_bytes() == 100
    assert memory.account.has_capacity(8 * MIB - 100)
    assert not memory.account.has_capacity(8 * MIB)
    memory.account.release(100)
    assert memory.get_usage_bytes() == 0


def test_reservations_are_granted_in_order_and_oversized_ones_alone():
    worker, granted = create_worker(), []
    account = worker.shard.memory.account
    first, oversized, cancelled, last = [
        account.reserve(size_mib * MIB, lambda size_mib=size_mib: granted.append(size_mib))
        for size_mib in (5, 50, 2, 1)
    ]
    assert first.is_granted
    assert account.get_waiting_count() == 3
    for reservation, expected in [(cancelled, []), (first, [50]), (first, [50]), (oversized, [50, 1]), (last, [50, 1])]:
        account.release_reservation(reservation)
        worker.run_queue.run()
        assert granted == expected
    assert account.charged_bytes == 0
