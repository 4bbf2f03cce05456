"""Virtual hosts for tests: network namespaces on a bridge in its own namespace, isolated from the real interfaces.

The namespaces are unnamed and held by this process's descriptors, so parallel tests cannot collide, and each is deleted
with its last process. Requires root, iproute2 and nftables, and vde-wirefilter for added latency.
"""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

_CURRENT_NAMESPACE_PATH = "/proc/thread-self/ns/net"
_TIMEOUT_S = 30
# Large enough for the bandwidth-delay product of a link with added latency.
_TCP_BUFFERS = f"4096 {1 << 20} {32 << 20}"


@cache
def find_missing_requirement(with_delay=False):
    """Return why this machine cannot create virtual hosts, or None if it can."""
    for program in ("ip", "nft", "nsenter", "unshare", "setpriv", *(["wirefilter"] if with_delay else [])):
        if not shutil.which(program):
            return f"test hosts need the program {program}"
    probe = "ip link add name probe type bridge && nft add table bridge probe"
    probe += " && ip tuntap add name wire mode tap" if with_delay else ""
    probe_result = subprocess.run(["unshare", "--net", "sh", "-c", probe], capture_output=True, text=True)
    return (
        f"test hosts need the privilege to create network namespaces: {probe_result.stderr.strip()}"
        if probe_result.returncode
        else None
    )


def create_lan_or_skip(with_delay=False):
    import pytest  # benchmarks import this module without pytest

    if reason := find_missing_requirement(with_delay):
        pytest.skip(reason)
    return VirtualLan()


class NetworkNamespace:
    """An unnamed network namespace in which commands and the calling thread can run."""

    def __init__(self):
        with _restore_namespace_on_exit():
            os.unshare(os.CLONE_NEWNET)
            self._descriptor = os.open(_CURRENT_NAMESPACE_PATH, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.prefix = ["nsenter", f"--net={self.path}"]  # it execs the command, so the process id is the command's
        self._child_processes = []

    @contextmanager
    def enter_namespace(self):
        """Move the calling thread into the namespace. Sockets, threads and processes created meanwhile stay in it."""
        with _restore_namespace_on_exit():
            os.setns(self._descriptor, os.CLONE_NEWNET)
            yield self

    def run(self, command, **options):
        """Return the command's output. It must succeed."""
        options.setdefault("timeout", _TIMEOUT_S)
        return subprocess.check_output([*self.prefix, *command], text=True, **options)

    def start(self, command, **options):
        """Return a Popen that is killed by `close`, or when the calling thread exits."""
        process = subprocess.Popen([*self.prefix, "setpriv", "--pdeathsig", "KILL", *command], **options)
        self._child_processes.append(process)
        return process

    def run_ip_commands(self, *commands):
        self.run(["ip", "-batch", "-"], input="\n".join(commands))

    def list_pids(self):
        """Return the ids of the other processes in the namespace, which can only be descendants of this one."""
        namespace_stat, pids = os.fstat(self._descriptor), []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                if (pid := int(link.parts[2])) != os.getpid() and os.path.samestat(link.stat(), namespace_stat):
                    pids.append(pid)
        return pids

    def close(self):
        for pid in self.list_pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self._child_processes:
            process.kill()
            with process:
                pass
        os.close(self._descriptor)


class VirtualHost(NetworkNamespace):
    """A namespace with loopback, and with `address` and the multicast route on eth0."""

    def __init__(self, number):
        super().__init__()
        self.address = f"192.0.2.{number}"
        self.switch_port = f"port{number}"


class VirtualLan:
    """A context manager for hosts on one bridge. They share the file system, but not ports or abstract sockets."""

    def __init__(self):
        self.hosts = []
        self._blocked_pairs = set()
        self._switch = NetworkNamespace()
        self._switch.run_ip_commands("link add name switch type bridge mcast_snooping 0", "link set switch up")

    def add_host(self, delay_ms=0):
        """`delay_ms` is added each way, so 25 gives a round trip of 50 ms to a host that has none."""
        host = VirtualHost(len(self.hosts) + 1)
        self.hosts.append(host)
        if delay_ms:
            self._attach_with_delay(host, delay_ms)
        else:
            self._switch.run_ip_commands(f"link add name {host.switch_port} type veth peer name eth0 netns {host.path}")
        self._switch.run_ip_commands(f"link set {host.switch_port} master switch up")
        host.run_ip_commands(
            "link set lo up",
            f"address add {host.address}/24 dev eth0",
            "link set eth0 up",
            "route add 224.0.0.0/4 dev eth0",
        )
        with host.enter_namespace():
            for setting in ("tcp_rmem", "tcp_wmem"):
                Path("/proc/sys/net/ipv4", setting).write_text(_TCP_BUFFERS)
        _wait_until(lambda: "state forwarding" in self._switch.run(["ip", "-d", "link", "show", host.switch_port]))
        return host

    def _attach_with_delay(self, host, delay_ms):
        host_interface = f"far{host.switch_port}"
        # wirefilter deadlocks under load on pipes. It splits -v at a colon, so each tap's URL is given in a file.
        with TemporaryDirectory() as directory:
            for interface in (host_interface, host.switch_port):
                Path(directory, interface).write_text(f"tap://{interface}\n")
            command = [
                "wirefilter",
                "-v",
                f"{directory}/{host_interface}:{directory}/{host.switch_port}",
                "-d",
                str(delay_ms),
            ]
            self._switch.start(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _wait_until(
                lambda: all(
                    f" {interface}:" in self._switch.run(["ip", "link"])
                    for interface in (host_interface, host.switch_port)
                )
            )
        self._switch.run_ip_commands(f"link set {host_interface} netns {host.path} name eth0 txqueuelen 20000")
        self._switch.run_ip_commands(f"link set {host.switch_port} txqueuelen 20000")

    def block_traffic(self, sender, receiver):
        """Silently drop what one host sends to another, multicast included. The other way still works."""
        self._set_blocked_pairs(self._blocked_pairs | {(sender, receiver)})

    def partition(self, isolated_hosts, other_hosts=None):
        """Block both directions between two hosts or lists of hosts. `other_hosts` defaults to all the others."""
        isolated_hosts = _to_host_list(isolated_hosts)
        other_hosts = (
            [host for host in self.hosts if host not in isolated_hosts]
            if other_hosts is None
            else _to_host_list(other_hosts)
        )
        self._set_blocked_pairs(
            self._blocked_pairs | {pair for a in isolated_hosts for b in other_hosts for pair in ((a, b), (b, a))}
        )

    def restore_traffic(self, host=None):
        """Unblock the traffic to and from `host`, or all traffic."""
        self._set_blocked_pairs({pair for pair in self._blocked_pairs if host is not None and host not in pair})

    def _set_blocked_pairs(self, blocked_pairs):
        self._blocked_pairs = blocked_pairs
        # ARP is allowed, so that a partition causes timeouts rather than errors, and recovery is immediate.
        rules = "".join(
            f"iifname {a.switch_port} oifname {b.switch_port} ether type != arp drop\n" for a, b in blocked_pairs
        )
        chain = f"chain forward {{\ntype filter hook forward priority 0;\n{rules}}}"
        self._switch.run(["nft", "-f", "-"], input=f"flush ruleset\ntable bridge partitions {{\n{chain}\n}}\n")

    def close(self):
        for namespace in (*self.hosts, self._switch):
            namespace.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@contextmanager
def _restore_namespace_on_exit():
    with Path(_CURRENT_NAMESPACE_PATH).open("rb") as original_namespace:
        try:
            yield
        finally:
            os.setns(original_namespace, os.CLONE_NEWNET)


def _to_host_list(hosts):
    return [hosts] if isinstance(hosts, VirtualHost) else list(hosts)


def _wait_until(condition):
    deadline_s = time.monotonic() + _TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise TimeoutError("a virtual host's network link did not come up")
        time.sleep(0.01)
