"""Queue statistics for the management API. This module is compiled because each poll reads every queue."""

from zbroker.queue.paged_list import PagedList, PageState
from zbroker.queue.queue import Queue


def get_queue_stats(queue: Queue) -> list[object]:
    """Return the values of the management API's `QueueStats` struct, in field order."""
    consumer_count = 0
    for consumer in queue.dispatcher.consumers:
        if not consumer.is_browser:
            consumer_count += 1
    return [
        queue.id,
        queue.destination.qualified_name,
        queue.role.value,
        queue.get_depth(),
        consumer_count,
        queue.enqueued_count,
        queue.get_delivered_count(),
        queue.requeued_count,
        queue.expired_count,
        queue.removed_count,
        queue.used_bytes,
        _get_oldest_timestamp_ms(queue),
        queue.dispatcher.is_paused,
        queue.get_limit_reason(),
    ]


def _get_oldest_timestamp_ms(queue: Queue) -> int | None:
    oldest_ms = 0
    for paged_list in queue.backlog.paged_lists:
        if paged_list.message_count:
            page = paged_list.pages[0]
            head = page.slots[page.head_slot] if page.state is PageState.RESIDENT else None
            timestamp_ms = page.head_timestamp_ms if head is None else head.timestamp_ms
            if timestamp_ms and (not oldest_ms or timestamp_ms < oldest_ms):
                oldest_ms = timestamp_ms
    return oldest_ms or None


def find_unread_heads(queue: Queue) -> list[PagedList]:
    """Return the paged lists whose first message has not been loaded since recovery."""
    return [
        paged_list
        for paged_list in queue.backlog.paged_lists
        if paged_list.message_count and paged_list.pages[0].state is PageState.UNREAD
    ]
