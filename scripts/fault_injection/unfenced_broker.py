"""Runs zbroker with fencing disabled, to verify that replication.py detects the resulting violations.

A leader that loses its replicas continues to confirm sends, without consulting etcd or its lease. When it rejoins,
the new leader does not check for commits that it lacks.
"""

import sys

from zbroker.cli.main import main
from zbroker.replication import leader as leader_module
from zbroker.replication.leader import Leader
from zbroker.replication.node import ReplicaNode

original_get_position, original_on_tick = Leader._get_replicated_position, Leader.on_tick


def get_unfenced_position(leader: Leader) -> int:
    return sys.maxsize if leader._released_position and not leader.streams else original_get_position(leader)


def tick_without_blocking(leader: Leader, now_ms: int) -> None:
    original_on_tick(leader, now_ms)
    leader.blocked_reason = ""


Leader._get_replicated_position, Leader.on_tick = get_unfenced_position, tick_without_blocking
ReplicaNode._check_lease = lambda node, now_ms: None
leader_module.contains_commit_index = lambda history, sequence, commit_index: True
main()
