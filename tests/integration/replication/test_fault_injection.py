"""Tests a short run of scripts/fault_injection/replication.py, and its history checker."""

import subprocess
import sys

import pytest

from scripts.fault_injection.history import ConfirmedSend, History
from tests.support.hosts import find_missing_requirement
from tests.support.paths import REPOSITORY_ROOT


def run_faults(directory, *faults, options=()):
    if reason := find_missing_requirement():
        pytest.skip(reason)
    command = [sys.executable, "-m", "scripts.fault_injection.replication", "--directory", directory]
    command += ["--seed", "1", "--timeout-ms", "2000"]
    command += ["--max-fault-s", "0.3", "--faults", str(len(faults)), "--only", *faults, *options]
    return subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=110)


def test_invariants_hold_under_injected_faults(has_etcd, tmp_path):
    result = run_faults(tmp_path, "kill-leader", "isolate-leader", "wipe", "pause", "one-way", "restart-etcd")
    assert result.returncode == 0, result.stdout + result.stderr


def test_checker_detects_disabled_fencing(has_etcd, tmp_path):
    result = run_faults(tmp_path, "isolate-leader", options=["--break-fence"])
    assert "VIOLATED, confirmed and lost" in result.stdout, result.stdout + result.stderr
    assert "VIOLATED, two leaders confirming" in result.stdout
    assert result.returncode == 1


def test_checker_distinguishes_a_duplicate_from_a_redelivery():
    history = History(
        {"a", "b", "c"}, [ConfirmedSend("a", 0, 1)], ["a", "a"], [("b", False), ("b", True), *[("c", False)] * 2]
    )
    assert history.find_violations() == {"stored twice": ["a"], "delivered again, unmarked": ["c"]}
