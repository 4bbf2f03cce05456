"""Identifies one copy of a message. Copies share a message id, for example as dead letters of several subscribers."""

from hashlib import blake2b

from zbroker.model.message import Message
from zbroker.routing.catalog import SCHEDULER_QUEUE
from zbroker.services.scheduler import get_job_serial

_DIGEST_BYTES = 10

# A priority list index and a position, or UNACKED_LIST_INDEX and a delivery tag. Only non-durable subscriptions
# need one: they share Message objects, so Message.position does not apply to them.
type MessageLocation = tuple[int, int]
UNACKED_LIST_INDEX = -1


def compute_copy_id(broker_id: str, queue_id: int, message: Message, location: MessageLocation | None = None) -> str:
    """Return a unique id that is stable across paging and requeuing, and for a stored message across restarts.

    A restart resets positions, so an id that depends on one includes `broker_id`, which changes at each start.
    The message id and timestamp distinguish the ids of different journals.
    """
    key: tuple[object, ...]
    if location is not None:
        key = (broker_id, *location)
    elif message.envelope.destination == SCHEDULER_QUEUE:
        serial = get_job_serial(message)
        key = (serial,) if serial > 0 else (broker_id, serial)
    elif message.store_id:
        key = (message.store_id,)
    else:
        key = (broker_id, message.envelope.priority, message.position)
    identity = repr((queue_id, message.get_message_id(), message.timestamp_ms, key))
    return blake2b(identity.encode(), digest_size=_DIGEST_BYTES).hexdigest()
