"""A scripted client that calls `Session` directly, on a random worker of a simulated broker."""

import itertools

from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.session.authenticator import Credentials
from zbroker.session.consumer_spec import ConsumerSpec
from zbroker.session.listener import SessionListener

MAX_ROUND_TRIP_MS = 100  # longer than any exchange between simulated processes


def get_body(delivery):
    return delivery.message.body.decode()


class SessionClient(SessionListener):
    """Logs in on creation, and appends its deliveries to `inbox`. Tokens are callbacks."""

    def __init__(self, simulator):
        self.simulator = simulator
        self.session = simulator.random.choice(simulator.workers).session_factory.create(self, "simulated", True)
        self.connection_id = f"client-{simulator.generation}-{self.session.id}"
        self.session.login(Credentials(self.connection_id), None)
        self.inbox = []
        self._sequences = itertools.count(1)
        simulator.run_for(MAX_ROUND_TRIP_MS)

    def send(self, destination, *bodies, group_id=None):
        envelope = Envelope(
            parse_destination(destination), f"{self.connection_id}:1:1", MessageFormat.STOMP, BodyKind.TEXT, True
        )
        envelope.group_id = group_id
        messages = [Message(envelope, next(self._sequences), 0, 0, body.encode()) for body in bodies]
        self.session.create_producer("producer").send(messages, None, None)
        self.simulator.run_for(MAX_ROUND_TRIP_MS)

    def subscribe(self, destination, **options):
        spec = ConsumerSpec(f"{self.connection_id}:1:1", parse_destination(destination))
        for name, value in options.items():
            setattr(spec, name, value)
        self.consumer = self.session.subscribe(spec, None, None)
        self.simulator.run_for(MAX_ROUND_TRIP_MS)
        return self

    def receive(self, timeout_ms=MAX_ROUND_TRIP_MS):
        """Return the next delivery, or None after `timeout_ms`."""
        deadline_ms = self.simulator.now_ms + timeout_ms
        while (not self.inbox or self.session.is_input_paused()) and self.simulator.now_ms < deadline_ms:
            self.simulator.run_for(1)
        return self.inbox.pop(0) if self.inbox else None

    def list_bodies(self):
        return [get_body(delivery) for delivery in self.inbox]

    def crash(self):
        self.session.on_connection_lost()
        self.simulator.run_for(MAX_ROUND_TRIP_MS)

    def write_deliveries(self, consumer, deliveries):
        self.inbox += deliveries

    def write_result(self, token, error):
        assert error is None, error
        token()


def browse_queue(simulator, queue):
    browser = SessionClient(simulator).subscribe(queue, browse=True)
    browser.crash()
    return browser.list_bodies()
