"""A worker neither hangs nor crashes without file descriptors, and an unexpected exception restarts it."""

import ast
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.broker import RunningBroker, wait_until
from tests.support.flow_control import FlowControlBroker
from tests.support.paths import REPOSITORY_ROOT
from tests.support.stomp_socket_client import PERSISTENT, encode_frame
from zbroker.eventloop.futures import Future, spawn
from zbroker.model.errors import BrokerError
from zbroker.model.fatal import FatalError

DESCRIPTOR_LIMIT = 128
WORKER_PACKAGES = [
    "eventloop",
    "ipc",
    "management",
    "model",
    "network",
    "protocols",
    "queue",
    "routing",
    "services",
    "session",
    "util",
    "worker",
]

NO_DESCRIPTORS_PROGRAM = """
import importlib, resource, sys
import zbroker.runtime.worker_process
from zbroker.config.settings import Settings
from zbroker.model.selector import parse_selector
from zbroker.runtime.preload import preload_modules

preload_modules(Settings(workers=1))
resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
for module_name in sys.argv[1:]:
    importlib.import_module(module_name)
for text in ("a = 1", "hyphenated_props:a-b LIKE 'x%'", "convert_string_expressions:a IN ('1')"):
    parse_selector(text)
"text".encode("utf-16-be").decode("utf-16-be")
from concurrent.futures import ThreadPoolExecutor
"""

# It replaces functions of store.requests, because that module is interpreted even in the compiled build.
FAULT_INJECTION_PROGRAM = """
import errno, runpy, sys
from zbroker.store import requests

location, encode, decode_responses = sys.argv[1], requests.encode, requests.decode_responses
has_sent_trigger = False

def encode_or_fail(items):
    global has_sent_trigger
    frame = encode(items)
    if b"fault trigger" in frame and isinstance(items[0], requests.WriteRequest):
        if location == "run_queue":
            raise OSError(errno.EMFILE, "injected")
        has_sent_trigger = True
    return frame

def decode_or_fail(frame):
    if has_sent_trigger:
        raise OSError(errno.EMFILE, "injected")
    return decode_responses(frame)

requests.encode, requests.decode_responses = encode_or_fail, decode_or_fail
sys.argv = ["zbroker", *sys.argv[sys.argv.index("serve"):]]
runpy.run_module("zbroker", run_name="__main__")
"""


def find_function_level_imports():
    """Return the modules that functions in WORKER_PACKAGES import when they are called."""
    module_names = set()
    for package in WORKER_PACKAGES:
        for path in (REPOSITORY_ROOT / "zbroker" / package).rglob("*.py"):
            for function in ast.walk(ast.parse(path.read_text())):
                for node in ast.walk(function) if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef) else ():
                    if isinstance(node, ast.ImportFrom):
                        module_names.add(node.module)
                    elif isinstance(node, ast.Import):
                        module_names.update(alias.name for alias in node.names)
    return module_names


def test_preloaded_features_need_no_descriptor():
    module_names = find_function_level_imports()
    assert "cronsim" in module_names
    subprocess.run([sys.executable, "-P", "-c", NO_DESCRIPTORS_PROGRAM, *module_names], check=True, timeout=60)


def test_clients_are_served_while_connections_are_rejected_for_lack_of_descriptors(tmp_path):
    prefix = ["prlimit", f"--nofile={DESCRIPTOR_LIMIT}"]
    with FlowControlBroker(tmp_path, "w3", "", prefix=prefix) as broker:
        client = broker.stomp.connect()
        client.send("/queue/first", "pins the connection to one worker")
        with ExitStack() as stack:
            for _ in range(4 * DESCRIPTOR_LIMIT):
                stack.enter_context(socket.create_connection((broker.host, broker.stomp_port)))
            broker.wait_for_log("rejecting .*too many open files")
            assert broker.reload()
            for index in range(8):
                client.subscribe(f"/queue/{index}", {"selector": "a = 1"})
                client.send(f"/queue/{index}", str(index), {"a": "1", "AMQ_SCHEDULED_DELAY": "1", **PERSISTENT})
                assert client.receive().text == str(index)
        assert broker.count_ready_events() == 1


@pytest.mark.parametrize("location", ["run_queue", "store_response"])
def test_an_unexpected_os_error_restarts_the_worker(tmp_path, location):
    broker = RunningBroker(tmp_path, 1, prefix=[sys.executable, "-P", "-c", FAULT_INJECTION_PROGRAM, location])
    try:
        broker.start()
        with socket.create_connection((broker.host, broker.stomp_port)) as client:
            client.sendall(
                encode_frame("CONNECT", {})
                + encode_frame("SEND", {"destination": "/queue/a", **PERSISTENT}, "fault trigger")
            )
            wait_until(lambda: broker.count_ready_events() == 2, "the restart")
        assert "injected" in broker.read_log()
    finally:
        broker.stop()
        broker.kill()


async def raise_after(future, error):
    await future
    raise error


@pytest.mark.parametrize("error", [OSError("injected"), BrokerError("injected")])
def test_a_failed_task_is_fatal_and_not_raised_as_an_error_of_the_caller(error):
    future = Future()
    spawn(raise_after(future, error))
    with pytest.raises(FatalError) as raised:
        future.set_result()
    assert raised.value.__cause__ is error
    assert not isinstance(raised.value, Exception)
