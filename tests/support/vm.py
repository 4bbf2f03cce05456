"""Helpers that run vm:// clients in subprocesses, and inspect their files and shared memory."""

import os
import socket
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.broker import TIMEOUT_S
from zbroker.transport.local_endpoint import HELLO_RINGS, get_local_socket_path

RING_MEMORY_PATH = "/memfd:zbroker-rings"


@contextmanager
def run_python_program(source, *arguments):
    """Run `source` in a subprocess with text pipes, and `sys` and `zbroker` imported. Kill it on exit."""
    command = [sys.executable, "-P", "-c", f"import sys, zbroker\n{textwrap.dedent(source)}", *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def attach_raw_client(name):
    """Yield the control socket and shared memory of a client that has only completed the vm:// handshake."""
    with socket.socket(socket.AF_UNIX) as control_socket:
        control_socket.settimeout(TIMEOUT_S)
        control_socket.connect(str(get_local_socket_path(name)))
        control_socket.send(HELLO_RINGS)
        _, [descriptor], _, _ = socket.recv_fds(control_socket, 1, 1)
        with os.fdopen(descriptor, "r+b", buffering=0) as memory:
            yield control_socket, memory


def find_embedded_processes(name):
    """Return the role, by pid, of each broker process that has the lease file of `name` open."""
    lease_path = str(get_local_socket_path(name).with_suffix(".lease"))
    roles_by_pid = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            title = (process / "cmdline").read_text().split("\0")[0].strip()
            if title.startswith("zbroker: ") and any(
                path.startswith(lease_path) for path in list_open_files(process.name)
            ):
                roles_by_pid[int(process.name)] = title.removeprefix("zbroker: ")
    return roles_by_pid


def list_open_files(pid):
    paths = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            paths.append(str(link.readlink()))
    return paths


def list_shared_mappings(pid):
    return [
        line.split(None, 5)[5]
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
        if RING_MEMORY_PATH in line
    ]


def count_rings(pid):
    return len(list_shared_mappings(pid))


def list_runtime_files(name):
    path = get_local_socket_path(name)
    # The owner record outlives the broker.
    return [file for file in path.parent.glob(f"{path.stem}.*") if file.suffix != ".owner"]
