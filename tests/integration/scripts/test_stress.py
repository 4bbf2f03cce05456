"""Tests tiny runs of the stress benchmark."""

import subprocess
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT


@pytest.mark.parametrize(("max_latency_ms", "exit_status", "verdict"), [("inf", 0, "pass"), ("0", 1, "FAIL: latency")])
def test_exit_status_reports_a_missed_limit(max_latency_ms, exit_status, verdict):
    script = REPOSITORY_ROOT / "scripts/benchmarks/stress.py"
    arguments = ["ack-by-id", "expanding-bodies", "--scale", "0.001", "--max-latency-ms", max_latency_ms]
    result = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert result.returncode == exit_status, result.stdout + result.stderr
    assert result.stdout.count(verdict) == 2
