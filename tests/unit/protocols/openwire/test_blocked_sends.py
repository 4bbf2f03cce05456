"""Accounting for blocked sends when their connection is lost."""

from tests.support.openwire_client import InMemoryBroker, connect_openwire_client
from zbroker.config.settings import DestinationPolicy


def test_blocked_sends_of_a_lost_failover_connection_are_counted_as_dropped(caplog):
    broker = InMemoryBroker(
        policies=(DestinationPolicy(destination="queue://orders", memory_limit_bytes=4096, keep_in_memory=True),)
    )
    client = connect_openwire_client(broker, fault_tolerant=True)
    for _ in range(3):
        client.send_command(client.build_message(content=b"x" * 5000))
    client.disconnect()
    assert broker.worker.shard.drop_counter.total_count == 2
    assert "of queue://orders: their connection was lost while they were blocked" in caplog.text
