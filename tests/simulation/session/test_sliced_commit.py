"""Sliced commits through power loss: nothing confirmed is lost, and order and atomicity hold."""

import pytest

from tests.simulation.worker import test_early_dispatch
from tests.simulation.worker.test_early_dispatch import SynchronousProducer, run_simulation
from tests.support.actors import TransactionalForwarderActor
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.session.transaction_sends import MAX_UNPACKED_MESSAGES

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def pad_local_transactions(session):
    """Make the local transactions large, with non-persistent messages to a topic that has no subscription."""
    envelope = Envelope(parse_destination("topic://padding"), "padding:1:1", MessageFormat.STOMP, BodyKind.TEXT, False)
    for transaction in session.transactions.list_local():
        if not transaction.sends.is_large():
            transaction.sends.append([Message(envelope, 0, 0, 0, b"")] * (MAX_UNPACKED_MESSAGES + 1))
            assert transaction.sends.is_large()


class SlicedCommitForwarder(TransactionalForwarderActor):
    """Its local transactions acknowledge a message, and their output follows the padding."""

    def build_message(self, destination, body):
        pad_local_transactions(self.connection.session)
        return super().build_message(destination, body)


class SlicedCommitProducer(SynchronousProducer):
    """A sliced commit assigns store ids to copies, so only the final check for loss covers its messages."""

    def commit(self, session, name, on_confirmed):
        pad_local_transactions(session)
        super().commit(session, name, on_confirmed)

    def _is_safe(self, body, message):
        return body in self.checker.transactional_bodies or super()._is_safe(body, message)


@pytest.mark.parametrize("seed", range(8))
def test_invariants_hold_when_every_commit_is_sliced(seed, monkeypatch):
    monkeypatch.setattr(test_early_dispatch, "TransactionalForwarderActor", SlicedCommitForwarder)
    assert run_simulation(seed, producer_class=SlicedCommitProducer).transactional_bodies
