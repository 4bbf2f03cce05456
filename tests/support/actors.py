"""Randomized clients for the simulated broker, and the checker of its delivery guarantees."""

import itertools
from collections import Counter, deque

from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.session.authenticator import Credentials
from zbroker.session.consumer_spec import ConsumerSpec
from zbroker.session.listener import SessionListener

DEAD_LETTER_QUEUE = "ActiveMQ.DLQ"


class DeliveryChecker:
    """Records sends, deliveries and acknowledgements by (target, body). A target is a queue or a subscription."""

    def __init__(self):
        self.expected_persistent = set()  # confirmed, and persistent
        self.expected_non_persistent = set()
        self.rolled_back_bodies = set()  # bodies that were rolled back
        self.delivery_counts = Counter()
        self.ack_sent = set()  # an acknowledgement was sent
        self.ack_confirmed = set()  # the acknowledgement was confirmed
        self.unacked_connections = {}

    def record_delivery(self, delivery_key, message, connection):
        assert delivery_key not in self.ack_confirmed, (
            f"{delivery_key} was redelivered after its acknowledgement was confirmed"
        )
        assert delivery_key[1] not in self.rolled_back_bodies, f"{delivery_key} was rolled back"
        assert message.redelivery_count or not self.delivery_counts[delivery_key], (
            f"{delivery_key} was stored twice, or is not marked redelivered"
        )
        previous_connection = self.unacked_connections.get(delivery_key)
        assert previous_connection is None or not previous_connection.is_open or delivery_key in self.ack_sent, (
            f"{delivery_key} is unacknowledged on two connections"
        )
        self.unacked_connections[delivery_key] = connection
        self.delivery_counts[delivery_key] += 1


class ActorConnection(SessionListener):
    """A session whose commands are buffered while its input is paused, as in a socket. Tokens are callbacks."""

    def __init__(self, actor, connection_id, client_id="", is_resumable=False):
        self._actor = actor
        self._simulator = actor.simulator
        self._generation = actor.simulator.generation
        self._is_dropped = False
        self._commands = deque()
        self.worker = actor.simulator.random.choice(actor.simulator.workers)
        self.session = self.worker.session_factory.create(self, "simulated", True)
        credentials = Credentials(connection_id)
        credentials.client_id = client_id
        credentials.is_resumable = is_resumable
        self.session.login(credentials, lambda: None)

    @property
    def is_open(self):
        return not self._is_dropped and self._generation == self._simulator.generation

    def submit_command(self, command):
        self._commands.append(command)
        self.resume_input()

    def resume_input(self):
        while self._commands and self.is_open and not self.session.is_input_paused():
            self._commands.popleft()(self.session)

    def write_result(self, token, error):
        # The loss of the previous connection is not yet detected.
        if error is not None and error.code == "invalid-client-id":
            self.drop()
        elif self.is_open and error is not None and self._actor.is_expected_error(error):
            token()
        elif self.is_open:
            assert error is None, error
            token()

    def write_deliveries(self, consumer, deliveries):
        if self.is_open and consumer is self._actor.consumer:
            self._actor.on_deliveries(deliveries)

    def on_consumer_drained(self, consumer):
        if self.is_open:
            self._actor.is_pulling = False

    def drop(self, detection_delay_ms=0):
        if self.is_open:
            self._is_dropped = True
            self._simulator.call_later_unless_crashed(detection_delay_ms, self.session.on_connection_lost)

    def on_evicted(self):
        self._is_dropped = True


class Actor:
    """Base class: calls `step` at random intervals, and randomly drops and reopens its connection."""

    def __init__(self, simulator, checker, name):
        self.simulator = simulator
        self.random = simulator.random
        self.checker = checker
        self.name = name
        self.connection = None
        self.is_quiescing = False  # set for the end of a run: no more new work, and no more faults
        self.is_stopped = False
        self._sequences = itertools.count(1)
        self._schedule_step()

    def is_expected_error(self, error):
        return False

    def _schedule_step(self):
        self.simulator.call_later(self.random.random() * 3, self._run_step)

    def _run_step(self):
        if self.is_stopped:
            return
        if self.connection is None or not self.connection.is_open:
            self.connect()
        elif not self.is_quiescing and self.random.random() < 0.01:
            self.connection.drop(self.random.choice([0, 0, 30]))
        elif self.connection.session.is_logged_in and not self.connection.session.is_input_paused():
            self.step()
        self._schedule_step()

    def build_message(self, destination, body, persistent=True, **fields):
        envelope = Envelope(
            parse_destination(destination), f"{self.name}:1:1", MessageFormat.STOMP, BodyKind.TEXT, persistent
        )
        for name, value in fields.items():
            setattr(envelope, name, value)
        padding = b" " * self.random.choice([0, 0, 50, 3000])
        return Message(envelope, next(self._sequences), 0, 0, body.encode() + padding)


class ProducerActor(Actor):
    """Resends its unconfirmed messages after each reconnect."""

    def __init__(self, simulator, checker, name, targets_by_destination):
        super().__init__(simulator, checker, name)
        self._targets_by_destination = targets_by_destination
        self._message_numbers = itertools.count(1)
        self.unconfirmed = {}
        self._generation = simulator.generation

    def connect(self):
        self.connection = ActorConnection(self, self.name, is_resumable=True)
        self._producer = self.connection.session.create_producer(self.name)
        if self._generation != self.simulator.generation:  # non-persistent messages may be lost in a crash
            self.unconfirmed = {body: sent for body, sent in self.unconfirmed.items() if sent.envelope.is_persistent}
            self._generation = self.simulator.generation
        for body in list(self.unconfirmed):
            self._send(body)

    def step(self):
        for _ in range(0 if self.is_quiescing or len(self.unconfirmed) > 20 else self.random.choice([0, 1, 1, 5])):
            body = f"{self.name}/{next(self._message_numbers)}"
            self.unconfirmed[body] = self.create_message(self.random.choice(list(self._targets_by_destination)), body)
            self._send(body)

    def create_message(self, destination, body):
        group = self.random.choice([None, "g1", "g2"])
        return self.build_message(destination, body, self.random.random() < 0.7, group_id=group)

    def _send(self, body):
        message, producer = self.unconfirmed[body], self._producer

        def on_confirmed():
            del self.unconfirmed[body]
            expected = (
                self.checker.expected_persistent
                if message.envelope.is_persistent
                else self.checker.expected_non_persistent
            )
            expected.update(
                (target, body) for target in self._targets_by_destination[message.envelope.destination.qualified_name]
            )

        self.connection.submit_command(lambda _: producer.send([message.copy()], None, on_confirmed))


class SparseProducerActor(ProducerActor):
    """Sends persistent messages, some scheduled or expiring, at a rate that lets its queues become idle."""

    def __init__(self, simulator, checker, name, queue_names):
        super().__init__(
            simulator, checker, name, {f"queue://{queue_name}": [queue_name] for queue_name in queue_names}
        )

    def step(self):
        if len(self.unconfirmed) < 2:
            super().step()

    def create_message(self, destination, body):
        variant = self.random.random()
        if variant < 0.15:
            schedule = b"AMQ_SCHEDULED_DELAY:%d\n" % self.random.randint(1, 60)
            return self.build_message(destination, body, raw_properties=schedule)
        message = self.build_message(destination, body)
        if variant < 0.25:
            message.expires_ms = self.simulator.workers[0].run_queue.runtime.now_ms() + self.random.randint(1, 30)
        return message


class QueueRemovalRaceActor(ProducerActor):
    """Creates empty queues, and sends to one only while its removal is in progress, as a client may by chance."""

    def __init__(self, simulator, checker, name, queue_prefix):
        super().__init__(simulator, checker, name, {})
        self._queue_prefix = queue_prefix
        self._queue_indexes = itertools.count()

    def step(self):
        if self.is_quiescing:
            return
        catalog = self.connection.worker.catalog
        removed_queues = [
            queue.destination
            for worker in self.simulator.workers
            for queue in worker.shard.queues.values()
            if queue.is_route_removed and queue.id in catalog.entries_by_queue_id
            if queue.destination.name.startswith(self._queue_prefix)
        ]
        for queue in removed_queues:
            body = f"{self.name}/{next(self._message_numbers)}"
            self._targets_by_destination[queue.qualified_name] = [queue.name]
            self.unconfirmed[body] = self.build_message(queue.qualified_name, body)
            self._send(body)
        if not removed_queues and self.random.random() < 0.2:
            names = [f"{self._queue_prefix}{self.name}-{next(self._queue_indexes)}" for _ in range(2)]
            self.connection.submit_command(
                lambda session: session.create_destination(parse_destination(",".join(names)), None)
            )


class QueueDeletionActor(Actor):
    """Deletes queues at random, including non-empty ones."""

    def __init__(self, simulator, checker, name, queue_names):
        super().__init__(simulator, checker, name)
        self._queue_names = queue_names
        self._connection_ids = itertools.count()

    def is_expected_error(self, error):
        return "still has an active consumer" in str(error)

    def connect(self):
        self.connection = ActorConnection(self, f"{self.name}-{next(self._connection_ids)}")

    def step(self):
        if not self.is_quiescing and self.random.random() < 0.2:
            queue = parse_destination(self.random.choice(self._queue_names))
            self.connection.submit_command(lambda session: session.delete_destination(queue, lambda: None))


class ConsumerActor(Actor):
    """Acknowledges, rejects, closes and reopens at random."""

    def __init__(
        self, simulator, checker, name, destination, *, durable=False, rejects_messages=False, checks_order=False
    ):
        super().__init__(simulator, checker, name)
        self._destination = parse_destination(destination)
        self._is_durable = durable
        self._rejects_messages = rejects_messages
        self._checks_order = checks_order
        self._connection_ids = itertools.count()

    def connect(self):
        client_id = self.name if self._is_durable or self._checks_order else ""
        self.connection = ActorConnection(self, f"{self.name}-{next(self._connection_ids)}", client_id)
        self._subscribe()

    def _subscribe(self):
        self.inbox = deque()
        self.is_pulling = False
        self.consumer = None
        self._last_number_by_producer = {}
        spec = ConsumerSpec(f"{self.name}:1:1", self._destination)
        spec.subscription = self.name if self._is_durable else ""
        spec.prefetch = self._prefetch = self.random.choice([5, 100] if self.is_quiescing else [0, 1, 5, 100])
        self.connection.submit_command(lambda session: setattr(self, "consumer", session.subscribe(spec, None, None)))

    def get_delivery_key(self, delivery):
        target = self.name if self._is_durable else delivery.message.envelope.destination.name
        return target, delivery.message.body.decode().strip()

    def on_deliveries(self, deliveries):
        for delivery in deliveries:
            delivery_key = self.get_delivery_key(delivery)
            if delivery_key[0] == DEAD_LETTER_QUEUE:
                delivery_key = (
                    f"{DEAD_LETTER_QUEUE} from {delivery.message.envelope.original_destination.name}",
                    delivery_key[1],
                )
            self.checker.record_delivery(delivery_key, delivery.message, self.connection)
            self.inbox.append((delivery, delivery_key))
            if self._checks_order:
                producer_name, number = delivery_key[1].split("/")
                assert int(number) > self._last_number_by_producer.get(producer_name, 0), (
                    f"{delivery_key} is out of order"
                )
                self._last_number_by_producer[producer_name] = int(number)
        assert len(self.inbox) <= max(self._prefetch, 1), "the prefetch was exceeded"
        self.is_pulling = False

    def step(self):
        if self.consumer is None:
            return
        if not self.is_quiescing and self.random.random() < 0.01:
            self._resubscribe()
        elif self.inbox:
            for _ in range(len(self.inbox) if self.is_quiescing else self.random.randint(0, min(len(self.inbox), 4))):
                self.handle_delivery(*self.inbox.popleft())
        elif not self._prefetch and not self.is_pulling:
            self.is_pulling = True
            self.consumer.pull(1, self.random.choice([0, 5, None]))

    def _resubscribe(self):
        consumer = self.consumer
        consumer.stop()
        for _, delivery_key in self.inbox:
            del self.checker.unacked_connections[delivery_key]
        self.connection.submit_command(lambda session: session.unsubscribe(consumer, None))
        self._subscribe()

    def handle_delivery(self, delivery, delivery_key):
        self.checker.ack_sent.add(delivery_key)

        def on_confirmed():
            self.checker.ack_confirmed.add(delivery_key)

        if self._rejects_messages and self.random.random() < 0.15:
            # Whether or not the rejection arrives, the message must be redelivered or dead-lettered.
            self.checker.ack_sent.remove(delivery_key)
            del self.checker.unacked_connections[delivery_key]
            self.connection.submit_command(lambda session: session.reject([delivery], "simulated", on_confirmed))
        else:
            self.connection.submit_command(lambda session: session.acknowledge(delivery, None))
            if self.random.random() < 0.3:
                self.connection.submit_command(lambda session: session.enqueue_result(on_confirmed))


class SwitchingConsumerActor(ConsumerActor):
    """Switches between `destinations` at random. Once `is_quiescing` is set, it reads `final_destination`."""

    def __init__(self, simulator, checker, name, destinations, final_destination):
        super().__init__(simulator, checker, name, final_destination, rejects_messages=True)
        self.destinations = list(destinations)
        self._final_destination = self._destination

    def _subscribe(self):
        if self.is_quiescing:
            self._destination = self._final_destination
        else:
            self._destination = parse_destination(self.random.choice(self.destinations))
        super()._subscribe()

    def step(self):
        super().step()
        if self.is_quiescing:
            must_resubscribe = self._destination != self._final_destination
        else:
            must_resubscribe = self.random.random() < (0.1 if self.inbox else 0.6)
        if must_resubscribe and self.consumer is not None:
            self._resubscribe()


class TransactionalForwarderActor(ConsumerActor):
    """Moves each message to two queues in one transaction, local or XA. Each output names its attempt."""

    def __init__(self, simulator, checker, name, source, output_queues):
        super().__init__(simulator, checker, name, source)
        self._output_queues = output_queues
        self._attempt_numbers = itertools.count(1)
        self._commit_decided_xids = set()  # xids that the transaction manager has resolved to commit
        self._active_xids = set()

    def connect(self):
        super().connect()
        self._active_xids = set()
        self._producer = self.connection.session.create_producer(self.name)

    def step(self):
        if self.random.random() < 0.05:
            self.connection.session.transactions.list_in_doubt(self._recover_in_doubt)
        super().step()

    def _resubscribe(self):
        self.connection.drop()

    def _recover_in_doubt(self, xids, _error):
        for xid in xids:
            if self.connection.is_open and xid.startswith(self.name) and xid not in self._active_xids:
                transactions = self.connection.session.transactions
                if xid in self._commit_decided_xids:
                    transactions.commit_branch(xid, False, lambda *_: None)
                else:
                    transactions.roll_back_branch(xid, lambda *_: None)

    def handle_delivery(self, delivery, delivery_key):
        connection, producer = self.connection, self._producer
        name = f"{self.name}#{next(self._attempt_numbers)}"
        body = f"{delivery_key[1]} by {name}"
        transaction_kind = self.random.choice(["local", "one-phase", "two-phase"])
        self.checker.unacked_connections.pop(delivery_key, None)

        def on_committed(_value=None, error=None):
            if connection.is_open:
                assert error is None, error
                self.checker.ack_confirmed.add(delivery_key)
                self.checker.expected_persistent.update((output_queue, body) for output_queue in self._output_queues)
                self._active_xids.discard(name)

        def on_prepared(_value, error):
            if connection.is_open:
                assert error is None, error
                self._commit_decided_xids.add(name)
                connection.session.transactions.commit_branch(name, False, on_committed)

        def run_transaction(session):
            transactions = session.transactions
            transaction = transactions.begin(name) if transaction_kind == "local" else transactions.join_branch(name)
            session.acknowledge(delivery, transaction)
            for output_queue in self._output_queues:
                producer.send([self.build_message(output_queue, body)], transaction, None)
            if transaction_kind == "local" and not self.is_quiescing and self.random.random() < 0.2:
                self.checker.rolled_back_bodies.add(body)
                transactions.roll_back(name, None)
                self.handle_delivery(delivery, delivery_key)
            elif transaction_kind == "local":
                transactions.commit(name, on_committed)
            elif transaction_kind == "one-phase":
                transactions.commit_branch(name, True, on_committed)
            else:
                self._active_xids.add(name)
                transactions.prepare_branch(name, on_prepared)

        connection.submit_command(run_transaction)
