"""Finds the oldest unacknowledged message of each queue. Compiled, since every scrape visits every delivery."""

from zbroker.session.deliveries import Delivery


def update_oldest_timestamps(oldest_ms: dict[int, int], deliveries: list[Delivery]) -> None:
    """Update `oldest_ms`, keyed by queue id, with the minimum timestamp of the unsettled `deliveries`."""
    for delivery in deliveries:
        timestamp_ms = delivery.message.timestamp_ms
        if timestamp_ms and not delivery.is_settled:
            queue_id = delivery.source.queue_id
            if queue_id not in oldest_ms or timestamp_ms < oldest_ms[queue_id]:
                oldest_ms[queue_id] = timestamp_ms
