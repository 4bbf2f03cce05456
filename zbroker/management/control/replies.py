"""Sends the replies to control requests."""

from itertools import batched

from zbroker.model.codecs import java
from zbroker.model.destination import Destination
from zbroker.model.errors import InvalidDestinationError, InvalidRequestError, NoSpaceError
from zbroker.model.message import DEFAULT_PRIORITY, BodyKind, Envelope, Message, MessageFormat
from zbroker.queue.queue import SPOOL_CONGESTED
from zbroker.routing.catalog import Catalog, check_not_internal
from zbroker.security.acl import Permission
from zbroker.services.flow_control import FlowControl
from zbroker.services.system_sender import SystemSender
from zbroker.session.authorizer import Authorizer

_REPLY_TYPE = "Advisory"
REPLY_BATCH_SIZE = 256


class ReplySender:
    """Sends non-persistent replies with the requester's permissions. At a limit it fails instead of blocking."""

    def __init__(self, catalog: Catalog, flow_control: FlowControl, system_sender: SystemSender) -> None:
        self._catalog = catalog
        self._flow_control = flow_control
        self._system_sender = system_sender

    def get_reply_destination(self, request: Envelope, authorizer: Authorizer) -> Destination:
        """Return the request's reply-to destination. Raises BrokerError unless the requester could send to it."""
        reply_to = request.reply_to
        if reply_to is None:
            raise InvalidRequestError(f"this request to {request.destination} needs a reply-to destination; set one")
        authorizer.check_access(Permission.WRITE, reply_to)
        for part in reply_to.get_parts():
            check_not_internal(part)
            if part.is_wildcard:
                raise InvalidDestinationError(f"cannot reply to the wildcard {part}; name one destination")
            if part.is_queue and not part.is_temporary:
                self._catalog.check_capacity(part, part.qualified_name)
        return reply_to

    def build_map_reply(self, reply_to: Destination, correlation_id: str | None, entries: dict[str, object]) -> Message:
        """The map is in OpenWire's format, the only one that distinguishes Java's int from long."""
        envelope = Envelope(
            reply_to, self._system_sender.producer_id, MessageFormat.OPENWIRE, BodyKind.MAP, False, DEFAULT_PRIORITY
        )
        envelope.type = _REPLY_TYPE
        envelope.correlation_id = correlation_id
        return self._system_sender.create_message(envelope, java.encode_map(entries))

    def build_forwarded_reply(self, reply_to: Destination, message: Message) -> Message:
        """Return a copy of `message` for `reply_to`, with a new id and its destination as the original one."""
        envelope = message.envelope.copy()
        envelope.original_destination = envelope.destination
        envelope.destination = reply_to
        envelope.producer_id = self._system_sender.producer_id
        envelope.is_persistent = False
        envelope.type = _REPLY_TYPE
        envelope.broker_path = None
        reply = self._system_sender.create_message(envelope, message.body)
        reply.timestamp_ms = message.timestamp_ms
        return reply

    async def send_replies(self, replies: list[Message]) -> None:
        """`replies` have one destination. Returns once they have reached its queues."""
        system_sender = self._system_sender
        for batch in batched(replies, REPLY_BATCH_SIZE, strict=False):
            [route] = await system_sender.resolve_routes_in_order([batch[0]])
            if route.deleted_destination is not None:
                raise InvalidDestinationError.from_deleted_name(route.deleted_destination.qualified_name)
            reason = self._flow_control.get_block_reason(route, False)
            if reason not in ("", SPOOL_CONGESTED):
                raise NoSpaceError(reason)
            for reply in batch:
                system_sender.add_message(reply, route)
            system_sender.release_when_enqueued(system_sender.charge_messages(list(batch)))
            await system_sender.pipeline.barrier()
