"""Tests a replica group whose disks have no free space."""

import pytest

from tests.support.replica_simulator import JOURNAL_DIRECTORY, ReplicaSimulator

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize("seed", range(3))
def test_a_group_restarts_on_full_disks_and_confirms_writes_from_its_reserves(seed):
    simulator = ReplicaSimulator(seed).start()
    simulator.wait_for_in_sync_replicas()
    for restart_index in range(2):
        for host in simulator.hosts:
            host.kill()
            host.disk.create(f"{JOURNAL_DIRECTORY}/../other-{restart_index}").allocate(host.disk.get_free_bytes())
        confirmation_count = simulator.confirmation_count
        simulator.start()
        simulator.run_until(
            lambda count=confirmation_count: (
                simulator.confirmation_count > count and len(simulator.get_in_sync_hosts()) == 3
            )
        )
        assert "is full" in simulator.get_leader().space_status.store_full_reason
