import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.broker import TIMEOUT_S, ZBROKER_COMMAND
from tests.support.paths import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"


def read_examples(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.mark.parametrize("page", ["../README.md", "python-client.md", "native-protocol.md"])
def test_the_python_examples_run(server, page):
    program = read_examples(page, "python").replace("61616", str(server.port))
    subprocess.run([sys.executable, "-P", "-c", program], check=True, timeout=TIMEOUT_S)


def test_the_command_line_examples_run(server, tmp_path):
    script = f'zbroker() {{ {shlex.join(ZBROKER_COMMAND)} "$@"; }}\n' + read_examples("command-line.md", "sh")
    script += f"echo {shlex.quote(read_examples('command-line.md', 'json'))} | zbroker send orders.copy --json\n"
    script += "zbroker receive orders.copy -t 0"
    environment = os.environ | {"ZBROKER_URI": server.uri}
    output = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environment, text=True, timeout=100)
    assert output.endswith("two\nthree\none pizza\n")
