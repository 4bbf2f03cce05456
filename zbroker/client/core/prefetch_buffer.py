"""Buffers the messages that the broker has delivered and the application has not yet received."""

from typing import final

from zbroker.client.core.channel import BrokerChannel
from zbroker.client.core.messages import Message


@final
class PrefetchBuffer:
    """One consumer's FIFO of prefetched messages. It keeps their size in the channel's `unread_bytes`.

    It is two lists, because mypyc compiles list operations inline and deque operations as method calls.
    """

    def __init__(self, channel: BrokerChannel) -> None:
        self._channel = channel
        self._tail: list[Message] = []
        self._reversed_head: list[Message] = []

    def has_messages(self) -> bool:
        return bool(self._reversed_head) or bool(self._tail)

    def list_messages(self) -> list[Message]:
        """Return the buffered messages, in unspecified order."""
        return self._reversed_head + self._tail

    def push_back(self, message: Message) -> None:
        self._channel.unread_bytes += message._size_bytes
        self._tail.append(message)

    def push_front(self, message: Message) -> None:
        self._channel.unread_bytes += message._size_bytes
        self._reversed_head.append(message)

    def pop_front(self) -> Message | None:
        if not self._reversed_head:
            if not self._tail:
                return None
            self._reversed_head, self._tail = self._tail, self._reversed_head
            self._reversed_head.reverse()
        message = self._reversed_head.pop()
        self._channel.unread_bytes -= message._size_bytes
        return message

    def clear(self) -> None:
        for message in self.list_messages():
            self._channel.unread_bytes -= message._size_bytes
        self._reversed_head = []
        self._tail = []
