"""Events that sessions and services publish without knowing their subscribers, such as the advisory service."""

from collections.abc import Callable
from typing import final

from zbroker.eventloop.futures import TaskCoroutine
from zbroker.model.destination import Destination
from zbroker.model.message import Message
from zbroker.routing.topics import TopicSubscription


@final
class ClientResource:
    """Describes an open connection, producer or consumer."""

    def __init__(
        self, role: str, resource_id: str, destination: Destination | None, get_fields: Callable[[], dict[str, object]]
    ) -> None:
        self.role = role  # "Connection", "Producer" or "Consumer"
        self.id = resource_id
        self.destination = destination
        self.get_fields = get_fields  # returns the current attributes, under their OpenWire names


@final
class BrokerEvents:
    """The listeners of each event on one worker. Publishers await the asynchronous ones before replying to a client."""

    def __init__(self) -> None:
        self.resource_listeners: list[Callable[[ClientResource, bool, bool], TaskCoroutine]] = []
        self.subscription_listeners: list[Callable[[TopicSubscription], TaskCoroutine]] = []
        self.message_listeners: list[Callable[[str, Destination, list[Message]], None]] = []
        self.consumed_listeners: list[Callable[[Message], None]] = []
        self.discarded_listeners: list[Callable[[list[Message], str, int], None]] = []
        self.slow_consumer_listeners: list[Callable[[ClientResource], None]] = []
        self.fast_producer_listeners: list[Callable[[str, Destination], None]] = []
        self.queue_full_listeners: list[Callable[[Destination], None]] = []

    async def publish_resource_change(self, resource: ClientResource, is_open: bool, is_migration: bool) -> None:
        """`is_migration` means that the resource only moves between workers, which clients must not observe."""
        for listener in self.resource_listeners:
            await listener(resource, is_open, is_migration)

    async def publish_subscription_added(self, subscription: TopicSubscription) -> None:
        for listener in self.subscription_listeners:
            await listener(subscription)

    def publish_message_event(self, event: str, destination: Destination, messages: list[Message]) -> None:
        """`event` is "Expired", "NoConsumer", "MessageDelivered" or "MessageDLQd"."""
        for listener in self.message_listeners:
            listener(event, destination, messages)

    def publish_message_consumed(self, message: Message) -> None:
        for listener in self.consumed_listeners:
            listener(message)

    def publish_messages_discarded(self, messages: list[Message], consumer_id: str, total_count: int) -> None:
        """`total_count` is the number of messages that the consumer has lost so far, including `messages`."""
        for listener in self.discarded_listeners:
            listener(messages, consumer_id, total_count)

    def publish_slow_consumer(self, consumer: ClientResource) -> None:
        for listener in self.slow_consumer_listeners:
            listener(consumer)

    def publish_fast_producer(self, producer_id: str, destination: Destination) -> None:
        for listener in self.fast_producer_listeners:
            listener(producer_id, destination)

    def publish_queue_full(self, destination: Destination) -> None:
        for listener in self.queue_full_listeners:
            listener(destination)
