"""Run in a new network namespace. Prints a broker's responses to a local client and to a remote one."""

import os
import socket
import subprocess
import sys

from tests.support.broker import TIMEOUT_S, RunningBroker

BROKER_ADDRESS, CLIENT_ADDRESS = "192.0.2.1", "192.0.2.2"


class VethBroker(RunningBroker):
    """Also listens on the veth interface that the remote client can reach."""

    def build_command(self):
        return [*super().build_command(), "--listen", f"stomp://{BROKER_ADDRESS}:{self.stomp_port}"]


def run_ip_commands(*commands, inherited_descriptors=()):
    subprocess.run(
        ["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True, pass_fds=inherited_descriptors
    )


def print_connect_response(port):
    with socket.create_connection((BROKER_ADDRESS, port), TIMEOUT_S) as client:
        client.sendall(b"CONNECT\nlogin:admin\npasscode:admin\n\n\0")
        print(client.recv(4096).decode(), end="")


def enter_new_namespace():
    os.unshare(os.CLONE_NEWNET)
    return os.open("/proc/self/ns/net", os.O_RDONLY)


client_namespace = enter_new_namespace()
enter_new_namespace()
run_ip_commands(
    "link set lo up",
    f"link add broker0 type veth peer name client0 netns /proc/self/fd/{client_namespace}",
    f"address add {BROKER_ADDRESS}/24 dev broker0",
    "link set broker0 up",
    inherited_descriptors=[client_namespace],
)
with VethBroker(sys.argv[1], workers=1) as running_broker:
    print_connect_response(running_broker.stomp_port)
    os.setns(client_namespace, os.CLONE_NEWNET)
    run_ip_commands(f"address add {CLIENT_ADDRESS}/24 dev client0", "link set client0 up")
    print_connect_response(running_broker.stomp_port)
