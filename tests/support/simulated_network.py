"""Several simulated brokers on one clock, with links that can be partitioned."""

import msgspec

from tests.support.simulator import EventScheduler, Simulator
from tests.support.stomp_memory_client import InMemoryStompClient
from zbroker.config.listeners import ListenerSettings
from zbroker.config.network import ConnectorSettings, NetworkSettings
from zbroker.config.settings import JournalSettings, Settings, UsageSettings
from zbroker.protocols.builtin import create_protocol_registry
from zbroker.protocols.transport import Transport

_RECONNECT_INTERVAL_MS = 25


class _LinkEndpoint(Transport):
    """One end of an in-memory connection that delivers bytes in order, with random latency."""

    def __init__(self, link, simulator, is_initiator):
        super().__init__(ListenerSettings(scheme="tcp"), "127.0.0.1:1", True)
        self.is_private = is_initiator
        self._link = link
        self.simulator = simulator
        self._generation = simulator.generation
        self._last_arrival_ms = 0
        self.is_open = True
        self.drops_input = False
        self.remote_endpoint = None
        worker = simulator.random.choice(simulator.workers)
        self.handler = create_protocol_registry(worker).create_handler(
            "outbound-link" if is_initiator else "link", self
        )

    def is_alive(self):
        return self.is_open and self._generation == self.simulator.generation

    def _schedule_arrival(self, on_arrival):
        simulator = self.simulator
        self._last_arrival_ms = max(
            self._last_arrival_ms + 1e-6,
            simulator.now_ms + simulator.random.choice([0.1, 1, 5]) * simulator.random.random(),
        )
        simulator.call_later(
            self._last_arrival_ms - simulator.now_ms,
            lambda: self.remote_endpoint.is_alive() and not self.remote_endpoint.drops_input and on_arrival(),
        )

    def write(self, chunks):
        if self.is_alive():
            self._link.sent_bytes += sum(map(len, chunks))
            self._schedule_arrival(lambda: self.remote_endpoint.handler.on_data_received(b"".join(chunks)))

    def close(self, flush):
        if self.is_alive():
            self._schedule_arrival(self.remote_endpoint.disconnect)
        self.is_open = False

    def disconnect(self):
        if self.is_alive():
            self.is_open = False
            self.handler.on_eof()


class SimulatedLink:
    """Replaces the bridge process for one address: connects, and reconnects after a failure."""

    def __init__(self, initiator, index, acceptor):
        self._simulators = initiator, acceptor
        self._connector_index = index
        self.endpoints = []
        self.is_partitioned = False
        self.sent_bytes = 0
        self._maintain_connection()

    def _maintain_connection(self):
        initiator, acceptor = self._simulators
        initiator.call_later(_RECONNECT_INTERVAL_MS, self._maintain_connection)
        if not all(endpoint.is_alive() for endpoint in self.endpoints):
            for endpoint in self.endpoints:
                endpoint.simulator.call_later(initiator.random.choice([0, 10, 80]), endpoint.disconnect)
        if not self.is_partitioned and not (self.endpoints and self.endpoints[0].is_alive()):
            initiator_endpoint, acceptor_endpoint = self.endpoints = [
                _LinkEndpoint(self, initiator, True),
                _LinkEndpoint(self, acceptor, False),
            ]
            initiator_endpoint.remote_endpoint, acceptor_endpoint.remote_endpoint = (
                acceptor_endpoint,
                initiator_endpoint,
            )
            initiator_endpoint.handler.on_data_received(
                b"\xf2" + self._connector_index.to_bytes(4, "little") + b"\x03\x00far"
            )

    def partition(self, detection_delay_ms=0):
        """Drop all data in transit. Each end detects the failure within `detection_delay_ms`."""
        self.is_partitioned = True
        for endpoint in self.endpoints:
            endpoint.drops_input = True
            endpoint.simulator.call_later(endpoint.simulator.random.random() * detection_delay_ms, endpoint.disconnect)

    def restore(self):
        self.is_partitioned = False


class _BrokerAdapter:
    """The broker interface that `InMemoryStompClient` requires."""

    def __init__(self, network, simulator):
        self.worker = simulator.random.choice(simulator.workers)
        self.run_until_idle = lambda: network.run_for(60)


class SimulatedNetwork:
    """Brokers named by one letter, connected by `links`.

    A link is "a>b" (a connects to b, one-way) or "a=b" (duplex), optionally in a tuple with its connector's settings.
    """

    def __init__(self, *links, seed=0, settings=None, **connector_defaults):
        self.scheduler = EventScheduler(seed)
        self.random = self.scheduler.random
        self.run_for = self.scheduler.run_for
        links = [(link, {}) if isinstance(link, str) else link for link in links]
        self.simulators = {}
        for name in sorted({name for link, _ in links for name in link[::2]}):
            connectors = tuple(
                ConnectorSettings(
                    duplex=link[1] == "=", **{"uri": "static:(tcp://far)"} | connector_defaults | connector_options
                )
                for link, connector_options in links
                if link[0] == name
            )
            base_settings = Settings(
                name=name,
                data_directory="/data",
                journal=JournalSettings(segment_bytes=64 << 10),
                usage=UsageSettings(disk_alarm_free_bytes=0),
                network=NetworkSettings(connectors=connectors),
            )
            self.simulators[name] = Simulator(
                seed, msgspec.structs.replace(base_settings, **(settings or {}).get(name, {})), self.scheduler
            )
        self.links = {}
        for position, (link, connector_options) in enumerate(links):
            index = sum(earlier_link[0] == link[0] for earlier_link, _ in links[:position])
            self.links[link + connector_options.get("name", "")] = SimulatedLink(
                self.simulators[link[0]], index, self.simulators[link[2]]
            )
        self.run_until_idle()

    def run_until_idle(self):
        self.run_for(600)

    def connect_client(self, name, **headers):
        return InMemoryStompClient(_BrokerAdapter(self, self.simulators[name]), **headers)

    def create_subscriber(self, name, destination, client_id=None, login=None, **headers):
        client = self.connect_client(name, **(login or {}), **({"client_id": client_id} if client_id else {}))
        client.send_command("SUBSCRIBE", id="1", destination=destination, **headers)
        self.run_until_idle()
        return client

    def send(self, name, destination, *bodies, **headers):
        client = self.connect_client(name)
        for body in bodies:
            client.send_command("SEND", str(body), destination=destination, **{"persistent": "true"} | headers)
        client.disconnect()
        self.run_until_idle()

    def get_queue_depths(self, queue=None):
        """Return the waiting message count of `queue`, or of all queues, for each broker where it is not 0."""
        depths = {
            name: sum(
                item.backlog.get_message_count()
                for worker in simulator.workers
                for item in worker.shard.queues.values()
                if queue in (None, item.destination.name)
            )
            for name, simulator in self.simulators.items()
        }
        return {name: depth for name, depth in depths.items() if depth}

    def get_network_status(self, name, section):
        return [item for worker in self.simulators[name].workers for item in worker.network.describe_status()[section]]

    def count_forwarded_messages(self):
        """Return how many messages the currently established links have forwarded."""
        return sum(link["messages_out"] for name in self.simulators for link in self.get_network_status(name, "links"))

    def get_diagnostics(self, name, destination):
        return " ".join(
            diagnostic
            for worker in self.simulators[name].workers
            for diagnostic in worker.network.diagnose_destination(destination)
        )
