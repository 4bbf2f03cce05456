"""Recognises ActiveMQ's control destinations. A message sent to one is a request to the broker, and is never routed."""

from collections.abc import Callable
from typing import Final

from zbroker.eventloop.futures import TaskCoroutine
from zbroker.model.destination import STATISTICS_PREFIX, Destination
from zbroker.model.message import Message
from zbroker.session.authorizer import Authorizer

_SCHEDULER_PREFIX: Final = "activemq.scheduler.management"  # ActiveMQ ignores the letter case of this name only
_COMMAND_AGENT_TOPIC: Final = "topic://ActiveMQ.Agent"

# Executes one request with the sender's permissions. Raises BrokerError.
type ControlRequestHandler = Callable[[Message, Authorizer], TaskCoroutine]


def is_scheduler_destination(destination: Destination) -> bool:
    return destination.name[: len(_SCHEDULER_PREFIX)].lower() == _SCHEDULER_PREFIX


def is_control_destination(destination: Destination) -> bool:
    """Whether `destination`, or any part of a composite, is a control destination."""
    for part in destination.get_parts():
        if (
            part.name.startswith(STATISTICS_PREFIX)
            or is_scheduler_destination(part)
            or part.qualified_name == _COMMAND_AGENT_TOPIC
        ):
            return True
    return False
