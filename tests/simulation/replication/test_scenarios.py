"""Tests individual failure scenarios of a simulated replica group."""

import copy
import itertools

import pytest

from tests.support.disk import MemoryDisk
from tests.support.replica_simulator import (
    JOURNAL_DIRECTORY,
    QUEUE_ID,
    REPLICATED_SETTINGS,
    STANDALONE_SETTINGS,
    ReplicaSimulator,
)
from tests.support.store import StoreDriver
from zbroker.replication import replication_stream
from zbroker.replication.group import build_promoted_group, select_most_recent_replica
from zbroker.replication.local_replica import LocalReplica
from zbroker.store.errors import StoreError
from zbroker.store.requests import PreparedTransaction, SequenceRange

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture
def simulator():
    simulator = ReplicaSimulator(1).start()
    simulator.wait_for_in_sync_replicas()
    return simulator


def get_followers(simulator):
    return [host for host in simulator.hosts if host is not simulator.get_leader()]


def get_status_reason(host):
    return host.node.get_status().reason


def confirms_writes_within(simulator, duration_ms=10_000):
    initial_value = simulator.confirmation_count
    simulator.run_for(duration_ms)
    return simulator.confirmation_count > initial_value


def read_segments(disk):
    return {path: bytes(content.data) for path, content in disk.files.items() if path.endswith(".journal")}


def create_standalone_disk(body):
    disk = MemoryDisk()
    StoreDriver(disk, STANDALONE_SETTINGS).create_queues(7).send([7], [body])
    return disk


def promote_most_recent_replica(simulator):
    view = simulator.etcd.get_view()
    simulator.etcd.write_group(build_promoted_group(view, select_most_recent_replica(view), "new"))


def test_sends_are_blocked_with_a_reason_while_there_is_one_replica(simulator):
    leader, others = simulator.get_leader(), get_followers(simulator)
    for host in others:
        host.kill()
    simulator.run_for(500)
    assert not confirms_writes_within(simulator)
    assert "fewer than two copies" in leader.space_status.store_full_reason
    others[0].start()
    assert confirms_writes_within(simulator, 2000)
    assert not leader.space_status.store_full_reason


def test_lost_replica_shows_as_down_until_it_is_replaced(simulator):
    def get_member_states():
        return sorted(member.state for member in simulator.get_leader().node.get_status().members)

    lost = get_followers(simulator)[0]
    lost.kill()
    simulator.run_for(5000)
    assert get_member_states() == ["down", "in-sync", "leader"]
    lost.disk = MemoryDisk()
    lost.start()
    simulator.run_for(5000)
    assert get_member_states() == ["in-sync", "in-sync", "leader"]


def test_replica_is_required_while_the_etcd_write_that_adds_it_is_in_doubt(simulator):
    joining_host = get_followers(simulator)[0]
    joining_host.kill()
    simulator.wait_for_in_sync_replicas(replica_count=2)
    joining_host.start()
    simulator.run_until(lambda: simulator.pending_etcd_requests and simulator.pending_etcd_requests.pop())
    simulator.blocked_pairs.add((simulator.get_leader(), "etcd"))
    joining_host.kill()
    simulator.run_for(300)
    assert not confirms_writes_within(simulator, 1500)
    simulator.blocked_pairs.clear()
    assert confirms_writes_within(simulator, 1500)


def test_first_follower_does_not_count_before_etcd_records_it():
    simulator = ReplicaSimulator(4, host_count=2)
    bootstrap_host, joining_host = simulator.hosts
    bootstrap_host.disk = create_standalone_disk(b"ours")
    bootstrap_host.start()
    simulator.run_until(lambda: bootstrap_host.node and bootstrap_host.node.leader)
    simulator.blocked_pairs.add((bootstrap_host, "etcd"))
    joining_host.start()
    assert not confirms_writes_within(simulator, 2000)
    assert joining_host.node.get_status().role == "follower"


def test_replica_is_not_proposed_until_it_has_all_confirmed_records(simulator):
    leader, joining_host = simulator.get_leader(), get_followers(simulator)[0]
    joining_host.kill()
    simulator.wait_for_in_sync_replicas(replica_count=2)
    joining_host.start()
    simulator.run_until(lambda: len(leader.node.leader.streams) == 2)
    simulator.blocked_pairs.add((joining_host, leader))
    simulator.run_until(lambda: joining_host.node._follower.position)
    simulator.step()
    joining_host.is_paused = True
    assert confirms_writes_within(simulator, 500)
    simulator.blocked_pairs.clear()
    simulator.run_for(1000)
    assert joining_host not in simulator.get_in_sync_hosts()
    joining_host.is_paused = False
    simulator.wait_for_in_sync_replicas()


@pytest.mark.parametrize("seed", range(4))
def test_catch_up_converges_during_concurrent_compaction(seed, monkeypatch, caplog):
    simulator = ReplicaSimulator(seed)
    for host in simulator.hosts[:2]:
        host.start()
    leader = simulator.wait_for_in_sync_replicas(replica_count=2)
    simulator.run_for(10_000)
    # Pause the catch-up in the middle of a file, while live changes continue.
    monkeypatch.setattr(replication_stream, "_CHUNKS_PER_ITERATION", 1)
    joining_host = simulator.hosts[2]
    joining_host.start()
    simulator.run_until(lambda: len(leader.node.leader.streams) == 2)
    for _pause in range(10):
        monkeypatch.setattr(replication_stream, "_CHUNKS_PER_ITERATION", 0)
        assert confirms_writes_within(simulator, 1000)
        monkeypatch.setattr(replication_stream, "_CHUNKS_PER_ITERATION", 1)
        simulator.run_for(100)
    simulator.wait_for_in_sync_replicas()
    simulator.has_traffic = False
    simulator.run_for(5000)
    assert read_segments(joining_host.disk) == read_segments(leader.disk)
    assert "lost replica" not in caplog.text


def test_catch_up_keeps_no_file_open_between_iterations(simulator, monkeypatch):
    """A file left open would have to be closed on every disconnect path, or its disk space would leak."""
    leader, joining_host = simulator.get_leader(), get_followers(simulator)[0]
    opened_files = []

    def open_file(path, writable=False):
        file = MemoryDisk.open(leader.disk, path, writable)
        if not writable:
            opened_files.append(file)
        return file

    monkeypatch.setattr(leader.disk, "open", open_file)
    monkeypatch.setattr(replication_stream, "_CHUNKS_PER_ITERATION", 1)
    joining_host.kill()
    joining_host.disk = MemoryDisk()
    joining_host.start()

    def has_caught_up():
        assert all(file._is_closed for file in opened_files)
        return joining_host.node and joining_host.node._follower.position

    simulator.run_until(has_caught_up)
    assert opened_files


def test_only_an_in_sync_replica_is_elected(simulator):
    leader, (stale_host, in_sync_host) = simulator.get_leader(), get_followers(simulator)
    stale_host.kill()
    simulator.wait_for_in_sync_replicas(replica_count=2)
    leader.kill()
    in_sync_host.kill()
    stale_host.start()
    assert not confirms_writes_within(simulator)
    assert "is known to have all confirmed records" in get_status_reason(stale_host)
    in_sync_host.start()
    assert simulator.wait_for_in_sync_replicas(replica_count=2) is in_sync_host


@pytest.mark.parametrize("lost", ["everything", ".journal", "head", "confirmed"])
def test_replica_with_missing_files_gets_a_new_id(simulator, lost):
    leader, (damaged_host, intact_host) = simulator.get_leader(), get_followers(simulator)
    previous_id = damaged_host.replica.identity.id
    for host in simulator.hosts:
        host.kill()
    for path in list(damaged_host.disk.files):
        if lost == "everything" or path.endswith(lost):
            damaged_host.disk.remove(path)
    damaged_host.is_corrupted = True
    damaged_host.start()
    simulator.run_for(10_000)
    assert damaged_host.replica.identity.id != previous_id
    assert simulator.etcd.leader is None
    intact_host.start()
    leader.start()
    simulator.wait_for_in_sync_replicas()


@pytest.mark.parametrize("is_elected", [False, True])
def test_follower_whose_journal_is_deleted_while_running_gets_a_new_id(simulator, is_elected):
    leader, (affected_host, other) = simulator.get_leader(), get_followers(simulator)
    previous_id, expected_bodies = affected_host.replica.identity.id, simulator.expected_bodies
    if is_elected:
        leader.kill()
        other.kill()
    for path in [*read_segments(affected_host.disk), f"{JOURNAL_DIRECTORY}/head"]:
        affected_host.disk.remove(path)
    affected_host.is_corrupted = simulator.expects_loss = True
    simulator.run_until(lambda: affected_host.replica.identity.id != previous_id)
    simulator.start().wait_for_in_sync_replicas()
    affected_host.kill()
    assert (
        expected_bodies.items() <= StoreDriver(affected_host.disk, REPLICATED_SETTINGS).load_backlog(QUEUE_ID).items()
    )


@pytest.mark.parametrize("corruption", ["header", "record", "seal", "truncated", "segment", "head", "all"])
def test_leader_does_not_replicate_corruption(simulator, corruption):
    leader, (intact_follower, wiped) = simulator.get_leader(), get_followers(simulator)
    simulator.has_traffic = False
    simulator.run_for(1000)
    previous_id, files = leader.replica.identity.id, leader.disk.files
    oldest = next(
        segment
        for segment in leader.node.leader.store.get_journal().segments
        if segment.end_id > min(simulator.expected_bodies)
    ).path
    if offset := {"header": 20, "record": 100, "seal": -1}.get(corruption):
        files[oldest].data[offset] ^= 1
    elif corruption == "truncated":
        del files[oldest].data[48:]
    else:
        for path in {
            "segment": [oldest],
            "head": [f"{JOURNAL_DIRECTORY}/head"],
            "all": list(read_segments(leader.disk)),
        }[corruption]:
            leader.disk.remove(path)
    leader.is_corrupted = True
    intact_follower.kill()
    wiped.kill()
    wiped.disk = MemoryDisk()
    simulator.start().run_until(lambda: leader.replica.identity.id != previous_id)
    simulator.has_traffic = True
    simulator.wait_for_in_sync_replicas()
    for host in simulator.hosts:
        host.kill()
        assert (
            simulator.expected_bodies.items()
            <= StoreDriver(host.disk, REPLICATED_SETTINGS).load_backlog(QUEUE_ID).items()
        )


def test_new_leader_without_a_follower_logs_why_it_is_not_serving(simulator, caplog):
    survivor = get_followers(simulator)[0]
    for host in simulator.hosts:
        host.kill()
    survivor.start()
    assert not confirms_writes_within(simulator)
    assert caplog.text.count("not serving: no other replica is in sync") == 1


def test_sends_are_blocked_with_a_reason_while_etcd_rejects_writes(simulator):
    leader = simulator.get_leader()
    simulator.etcd.is_full = True
    get_followers(simulator)[0].kill()
    simulator.run_for(4000)
    assert "etcd has not recorded" in leader.space_status.store_full_reason
    simulator.etcd.is_full = False
    assert confirms_writes_within(simulator, 2000)
    assert not leader.space_status.store_full_reason


def test_member_restored_from_a_backup_does_not_overwrite_the_others(simulator):
    restored = get_followers(simulator)[0]
    backup = copy.deepcopy(restored.disk)
    simulator.run_for(1000)
    for host in simulator.hosts:
        host.kill()
    restored.disk, simulator.expects_loss = backup, True
    expected_bodies, previous_id = dict(simulator.expected_bodies), restored.replica.identity.id
    restored.start()
    simulator.run_until(lambda: restored.node and restored.node.leader)
    simulator.has_traffic = False
    simulator.start()
    leader = simulator.run_until(lambda: len(simulator.get_in_sync_hosts()) == 3 and simulator.get_leader())
    assert restored.replica.identity.id != previous_id
    leader.kill()
    assert expected_bodies.items() <= StoreDriver(leader.disk, REPLICATED_SETTINGS).load_backlog(QUEUE_ID).items()


def test_copied_directory_cannot_join_while_the_original_runs(simulator):
    original, clone = get_followers(simulator)
    clone.kill()
    clone.disk = copy.deepcopy(original.disk)
    clone.start()
    assert confirms_writes_within(simulator, 5000)
    assert "must not be copied" in get_status_reason(clone)


def test_leader_that_no_replica_can_reach_steps_down(simulator):
    first = simulator.get_leader()
    simulator.isolate(first, simulator.hosts)
    simulator.run_until(lambda: simulator.get_leader() not in (None, first))
    assert confirms_writes_within(simulator, 2000)


def test_leader_partitioned_from_etcd_stops_serving(simulator):
    first = simulator.get_leader()
    simulator.isolate(first, ["etcd"])
    simulator.run_for(3100)
    assert not (first.node and first.node.leader)
    assert confirms_writes_within(simulator, 2000)


def test_paused_leader_confirms_nothing_even_if_it_trusts_its_lease(simulator):
    first = simulator.get_leader()
    first.clock_error_ms = 60_000
    simulator.run_for(1000)
    first.is_paused = True
    simulator.isolate(first, ["etcd"])
    second = simulator.run_until(lambda: simulator.get_leader() not in (None, first) and simulator.get_leader())
    second.is_paused, first.is_paused = True, False
    simulator.run_for(200)  # release the writes that all three replicas had already synced
    assert not confirms_writes_within(simulator, 2000)


def test_nothing_is_confirmed_until_etcd_recovers(simulator):
    simulator.etcd.is_up = False
    simulator.run_for(3100)
    assert not confirms_writes_within(simulator)
    simulator.etcd.is_up = True
    simulator.wait_for_in_sync_replicas()


def test_etcd_data_loss_blocks_elections_until_a_replica_is_promoted(simulator):
    stale_host = get_followers(simulator)[0]
    stale_host.kill()
    simulator.wait_for_in_sync_replicas(replica_count=2)
    simulator.etcd.reset()
    stale_host.start()
    simulator.run_for(1000)
    assert not confirms_writes_within(simulator)
    assert "etcd has no record of this group" in get_status_reason(stale_host)
    promote_most_recent_replica(simulator)
    assert simulator.wait_for_in_sync_replicas() is not stale_host


def test_group_that_lost_every_disk_restarts_only_after_promotion(simulator):
    for host in simulator.hosts:
        host.kill()
        host.disk = MemoryDisk()
    simulator.expects_loss = True
    assert not confirms_writes_within(simulator.start())
    promote_most_recent_replica(simulator)
    simulator.wait_for_in_sync_replicas()


def test_prepared_transactions_and_deduplication_windows_are_replicated():
    simulator = ReplicaSimulator(3, host_count=2)
    bootstrap_host, empty_host = simulator.hosts
    prepared, sequence_ranges = (
        [PreparedTransaction("xid", {7: [1]}, b"state")],
        [SequenceRange("connection", "producer", 1, 5)],
    )
    bootstrap_host.disk = create_standalone_disk(b"held")
    StoreDriver(bootstrap_host.disk, STANDALONE_SETTINGS).write(prepared=prepared, sequence_ranges=sequence_ranges)
    bootstrap_host.start()
    simulator.run_for(1000)
    simulator.start().wait_for_in_sync_replicas(replica_count=2)
    empty_host.kill(loses_power=True)
    recovered = StoreDriver(empty_host.disk, REPLICATED_SETTINGS).recovered
    assert (recovered.prepared, recovered.sequence_ranges) == (prepared, sequence_ranges)


def test_replica_ahead_of_the_promoted_one_keeps_its_journal(simulator):
    leader, (stale_host, in_sync_host) = simulator.get_leader(), get_followers(simulator)
    stale_host.kill()
    simulator.wait_for_in_sync_replicas(replica_count=2)
    leader.kill()
    in_sync_host.kill()
    leader.disk, simulator.expects_loss = MemoryDisk(), True
    leader.start()
    stale_host.start()
    simulator.run_for(5000)
    promote_most_recent_replica(simulator)
    simulator.wait_for_in_sync_replicas(replica_count=2)
    stale_host.kill()  # later terms and a longer journal must not hide the divergence
    stale_host.start()
    simulator.run_for(5000)
    initial_value = read_segments(in_sync_host.disk)
    in_sync_host.start()
    assert "has confirmed records that the group's leader lacks" in str(
        simulator.run_until(lambda: in_sync_host.failure)
    )
    assert read_segments(in_sync_host.disk) == initial_value
    assert confirms_writes_within(simulator, 1000)


def test_standalone_data_bootstraps_a_group_and_foreign_data_is_not_modified():
    simulator = ReplicaSimulator(2)
    bootstrap_host, empty_host, foreign_host = simulator.hosts
    bootstrap_host.disk, foreign_host.disk = create_standalone_disk(b"ours"), create_standalone_disk(b"theirs")
    bootstrap_host.start()
    simulator.run_for(1000)
    assert simulator.confirmation_count == 0
    simulator.start()
    assert simulator.wait_for_in_sync_replicas(replica_count=2) is bootstrap_host
    assert "contains data that is not from this group" in str(foreign_host.failure)
    assert list(StoreDriver(foreign_host.disk, STANDALONE_SETTINGS).load_backlog(7).values()) == [b"theirs"]
    empty_host.kill()
    assert list(StoreDriver(empty_host.disk, REPLICATED_SETTINGS).load_backlog(7).values()) == [b"ours"]


def test_replica_runs_standalone_only_after_its_identity_file_is_deleted(simulator):
    host = simulator.get_leader()
    host.kill()
    with pytest.raises(StoreError, match="to leave the group permanently"):
        StoreDriver(host.disk, STANDALONE_SETTINGS)
    host.disk.remove(f"{JOURNAL_DIRECTORY}/replica")
    assert (
        simulator.expected_bodies.items() <= StoreDriver(host.disk, STANDALONE_SETTINGS).load_backlog(QUEUE_ID).items()
    )


def test_replica_with_low_disk_space_blocks_sends(simulator, monkeypatch):
    monkeypatch.setattr("zbroker.replication.node.get_disk_alarm_reason", lambda *_: "its disk is nearly full")
    simulator.run_until(lambda: "its disk is nearly full" in simulator.get_leader().space_status.store_full_reason)


def test_replica_without_space_for_two_journals_deletes_its_outdated_one(simulator):
    simulator.run_for(5000)
    full_host = get_followers(simulator)[0]
    full_host.kill()
    simulator.run_for(20_000)
    full_host.disk.files.pop(f"{JOURNAL_DIRECTORY}/reserve", None)
    previous_id, simulator.has_traffic = full_host.replica.identity.id, False
    simulator.run_for(2000)
    needed_bytes = sum(map(len, read_segments(simulator.get_leader().disk).values()))
    full_host.disk.capacity_bytes = max(full_host.disk.get_used_bytes(), needed_bytes) + 4096
    full_host.start()
    simulator.run_until(lambda: len(simulator.get_in_sync_hosts()) == 3)
    assert full_host.replica.identity.id != previous_id


def test_outdated_journal_is_kept_if_deleting_it_would_not_free_enough_space(simulator):
    full_host = get_followers(simulator)[0]
    full_host.kill()
    simulator.run_for(10_000)
    full_host.disk.files.pop(f"{JOURNAL_DIRECTORY}/reserve", None)
    full_host.disk.capacity_bytes = full_host.disk.get_used_bytes() + 512
    initial_value = read_segments(full_host.disk)
    full_host.start()
    simulator.run_until(lambda: full_host.node and "no space" in get_status_reason(full_host))
    assert read_segments(full_host.disk) == initial_value


def test_power_loss_at_any_step_of_catch_up_leaves_an_intact_journal(simulator):
    host = get_followers(simulator)[0]
    host.kill()
    previous_bodies = dict(simulator.expected_bodies)
    simulator.run_for(1000)
    simulator.has_traffic = False
    simulator.run_for(500)
    outdated, previous_bodies = host.disk, previous_bodies.items() & simulator.expected_bodies.items()
    for operation_count in itertools.count():
        host.disk = copy.deepcopy(outdated)
        host.disk.simulate_power_loss = lambda disk=host.disk, seed=operation_count: (
            disk._rng.seed(seed),
            MemoryDisk.simulate_power_loss(disk),
        )
        host.disk.fail_after(operation_count)
        host.start()
        initial_generation = host.generation
        simulator.run_until(
            lambda initial_generation=initial_generation: (
                host.generation > initial_generation or (host.node and host.node._follower.position)
            )
        )
        is_done = host.generation == initial_generation
        host.kill(loses_power=True)
        assert (
            LocalReplica(host.disk, JOURNAL_DIRECTORY, lambda: "another", True).identity.id == host.replica.identity.id
        )
        assert previous_bodies <= StoreDriver(host.disk, REPLICATED_SETTINGS).load_backlog(QUEUE_ID).items()
        if is_done:
            break
    assert operation_count > 50
