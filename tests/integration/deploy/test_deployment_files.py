"""The files in deploy/, checked by the programs that read them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import REPOSITORY_ROOT

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"


def run_program(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    result = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_example_settings_load_with_and_without_the_commented_lines(load_config):
    text = (DEPLOY_DIRECTORY / "zbroker.toml").read_text()
    assert load_config(text).name == "broker1"
    lines = [line.replace("# ", "", 1) if "# [" in line or '"' in line else line for line in text.splitlines()]
    settings = load_config("\n".join(lines))
    assert settings.listen[-1].startswith("ssl://") and settings.security.tls.key and settings.network.connectors


def test_systemd_accepts_the_unit_and_its_security_score():
    text = (DEPLOY_DIRECTORY / "zbroker.service").read_text()
    Path("zbroker.service").write_text(text.replace("/opt/zbroker/bin/zbroker", sys.executable))
    assert "zbroker.service" not in run_program("systemd-analyze", "verify", "./zbroker.service")
    assert " OK" in run_program("systemd-analyze", "security", "--offline=true", "--threshold=20", "./zbroker.service")


def test_alerts_fire_for_failures_and_not_for_a_healthy_replica():
    run_program("promtool", "check", "rules", DEPLOY_DIRECTORY / "alerts.yml")
    run_program("promtool", "test", "rules", Path(__file__).with_name("alert_cases.yml"))
