"""The process titles that operators see in `ps`."""

import subprocess
from pathlib import Path

from tests.support.broker import TIMEOUT_S, RunningBroker


def test_a_standby_has_the_supervisors_title(tmp_path):
    with RunningBroker(tmp_path, workers=1) as first:
        command = [*first.build_command(), "--standby"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as standby:
            try:
                assert any("standing by" in line for line in standby.stderr)
                assert Path(f"/proc/{standby.pid}/cmdline").read_text().startswith("zbroker: supervisor")
            finally:
                standby.terminate()
                standby.wait(TIMEOUT_S)
