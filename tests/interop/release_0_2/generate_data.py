"""Regenerates `data_directories/` with the broker and the Python client of release 0.2.0.

Run `python -m tests.interop.release_0_2.generate_data` in the repository root. It takes up to 70 s.

Broker `upgrade-a` has a network connector to `upgrade-b`. Both are killed with two batches in doubt, and restarted
without the link. The link state is therefore in a checkpoint, and the remaining state in later change records.
The files are copied unchanged, without the disk reserve and the runtime files, which every start recreates.
"""

import os
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import zbroker
from tests.interop.release_0_2.http_api import call_api, count_in_doubt_messages
from tests.interop.release_0_2.release import extract_release
from tests.support.broker import TIMEOUT_S, RunningBroker, wait_until
from tests.support.paths import REPOSITORY_ROOT

OUTPUT_DIRECTORY = Path(__file__).with_name("data_directories")
SHORT_DELAY_S = 5
LONG_DELAY_S = 50 * 365 * 86_400


class LossyProxy:
    """Relays one loopback TCP connection, and can discard the bytes of either direction."""

    def __init__(self, target_port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target_port = target_port
        self.port = self._listener.getsockname()[1]
        self.discards_requests = self.discards_responses = False
        self.discarded_bytes = bytearray()
        threading.Thread(target=self._relay_connection, daemon=True).start()

    def _relay_connection(self):
        with (
            self._listener.accept()[0] as client,
            socket.create_connection(("127.0.0.1", self._target_port)) as server,
            selectors.DefaultSelector() as selector,
        ):
            selector.register(client, selectors.EVENT_READ, server)
            selector.register(server, selectors.EVENT_READ, client)
            while True:
                for key, _events in selector.select():
                    if not (data := key.fileobj.recv(65536)):
                        return
                    if self.discards_requests if key.fileobj is client else self.discards_responses:
                        self.discarded_bytes += data
                    else:
                        key.data.sendall(data)

    def close(self):
        self._listener.close()


def count_demands(broker):
    return sum(peer["demands"] for peer in call_api(broker, "network")["brokers"])


def write_link_state(sender, receiver, proxy):
    """Leave two batches in doubt on `sender`, of which `receiver` has stored the first."""
    with zbroker.connect(sender.uri) as local, zbroker.connect(receiver.uri, client_id="remote") as remote:
        remote.consumer("topic://remote", subscription="eu", selector="region = 'eu'").close()
        consumer = remote.consumer("forwarded", ack="individual")
        wait_until(lambda: count_demands(sender) >= 2, "the demand of the receiver")
        producer = local.producer("forwarded")
        producer.send("acknowledged")
        consumer.receive(timeout=TIMEOUT_S).ack()
        wait_until(lambda: not call_api(sender, "network")["links"][0]["in_flight"], "the first receipt")

        proxy.discards_responses = True
        producer.send("in doubt, stored")
        assert consumer.receive(timeout=TIMEOUT_S).body == "in doubt, stored"
        proxy.discards_requests = True
        producer.send("in doubt, lost")
        wait_until(lambda: b"in doubt, lost" in proxy.discarded_bytes, "the second batch")
    sender.kill()
    receiver.kill()


def write_local_state(broker):
    """Return the time at which the cron job and the short delays are all due."""
    with zbroker.connect(broker.uri, client_id="local") as connection:
        connection.producer("topic://remote").send("stored by 0.2", properties={"region": "eu"})

        connection.consumer("topic://prices", subscription="eu", selector="region = 'eu'").close()
        connection.consumer("topic://prices", subscription="all").close()
        for region in ("eu", "us"):
            connection.producer("topic://prices").send(f"{region} by 0.2", properties={"region": region})

        orders = connection.producer("orders")
        orders.send("text", properties={"count": 3, "rate": 0.5, "urgent": True}, correlation_id="c1", priority=7)
        orders.send(b"\x00\xff", type="raw", reply_to="replies", group="g1")
        orders.send({"amount": 5})

        connection.producer("paused").send("paused by 0.2")
        call_api(broker, "pause", destination="paused")

        connection.producer("failing").send("dead letter")
        with connection.consumer("failing", ack="individual") as consumer:
            consumer.receive(timeout=TIMEOUT_S).nack("cannot parse", retry=False)
        wait_until(lambda: list(connection.browse("ActiveMQ.DLQ")), "the dead letter")

        connection.producer("xa.input").send("consumed in the branch")
        # The OpenWire test client uses the current source.
        command = [sys.executable, "-m", "tests.interop.release_0_2.xa_client", str(broker.port)]
        subprocess.run(command, cwd=REPOSITORY_ROOT, env=os.environ | {"PYTHONPATH": ""}, check=True)

        connection.producer("scheduled.future").send("future", delay=LONG_DELAY_S)
        connection.producer("scheduled.once").send("once", delay=SHORT_DELAY_S)
        connection.producer("scheduled.repeated").send("repeated", delay=SHORT_DELAY_S, period=0.01, repeat=2)
        connection.producer("scheduled.cron").send("cron", cron="* * * * *")
    due_times_s = sorted(item["job"]["due_ms"] / 1000 for item in call_api(broker, "jobs")["items"])
    assert count_in_doubt_messages(broker) == 2
    assert broker.stop() == 0
    assert len(due_times_s) == 4 and time.time() < due_times_s[0], "a job was due before the stop; run this again"
    return due_times_s[-2]


def generate_data(work_directory):
    with (
        RunningBroker(work_directory / "b", 1, name="upgrade-b") as receiver,
        closing(LossyProxy(receiver.port)) as proxy,
    ):
        arguments = ["--network", f"static:(tcp://127.0.0.1:{proxy.port})"]
        with RunningBroker(work_directory / "a", 2, name="upgrade-a", http=True, arguments=arguments) as sender:
            write_link_state(sender, receiver, proxy)
            # The proxy does not relay a second connection. A clean stop truncates the zero fill of the journal.
            assert receiver.start().stop() == 0
            due_time_s = write_local_state(sender.start())
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    for broker in (sender, receiver):
        ignore = shutil.ignore_patterns("reserve", "run", "spool", "lock")
        shutil.copytree(broker.data_directory, OUTPUT_DIRECTORY / broker.name, ignore=ignore)
    time.sleep(max(due_time_s - time.time(), 0))  # the tests expect these jobs to be overdue


def main():
    if len(sys.argv) > 1:
        assert Path(zbroker.__file__).is_relative_to(sys.argv[1]), zbroker.__file__
        generate_data(Path(sys.argv[1]))
        return
    with tempfile.TemporaryDirectory() as work_directory:
        environment = extract_release(Path(work_directory, "source"))
        environment["PYTHONPATH"] += f"{os.pathsep}{REPOSITORY_ROOT}"
        subprocess.run([sys.executable, "-P", __file__, work_directory], env=os.environ | environment, check=True)


if __name__ == "__main__":
    main()
