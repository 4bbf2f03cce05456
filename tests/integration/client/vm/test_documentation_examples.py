"""The examples in docs/vm.md, and the pytest plugin."""

import os
import re
import subprocess
import sys

from tests.support.paths import REPOSITORY_ROOT
from tests.support.vm import run_python_program

PROGRAM, TEST = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/vm.md").read_text(), re.DOTALL)


def test_first_example_prints_its_message(name):
    with run_python_program(PROGRAM.replace("broker1", name)) as process:
        assert process.stdout.read() == "hello\n"


def test_fixtures_give_each_test_an_empty_broker(tmp_path):
    second_test = "def test_next(zbroker_connection):\n    assert not list(zbroker_connection.browse('orders'))\n"
    (tmp_path / "test_shop.py").write_text(TEST + second_test)
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "zbroker.testing", f"--basetemp={tmp_path / 'base'}"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in process.stdout, process.stdout


def test_plugin_imports_nothing_else():
    with run_python_program(
        "import pytest; old = set(sys.modules); import zbroker.testing; print(*set(sys.modules) - old)"
    ) as process:
        assert process.stdout.read() == "zbroker.testing\n"
