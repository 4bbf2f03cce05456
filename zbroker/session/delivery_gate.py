"""Decides when a consumer's prefetched deliveries may be written to its client."""

from typing import Final, final

from zbroker.config.policies import PolicyResolver
from zbroker.eventloop.run_queue import CancelTimer, RunQueue
from zbroker.session.deliveries import Delivery, DeliveryOwner
from zbroker.session.suspect_isolator import SuspectIsolator, is_suspect
from zbroker.util.rate_limited_log import RateLimitedLog

GROUP_TIMEOUT_MS: Final = 30_000


@final
class DeliveryGate:
    """Withholds a consumer's delivery, and all later ones, until earlier deliveries are settled. There are two reasons.

    Isolation: see `SuspectIsolator`. Group order: under a redelivery policy, a client that cannot revoke its prefetch
    gets one message of a group at a time, so that none overtakes a retry. A client that acknowledges in batches would
    deadlock, so that rule ends for a consumer that settles nothing within GROUP_TIMEOUT_MS.
    """

    def __init__(
        self,
        consumer: DeliveryOwner,
        isolator: SuspectIsolator,
        policies: PolicyResolver,
        run_queue: RunQueue,
        is_group_order_enabled: bool,
        timeout_log: RateLimitedLog,
    ) -> None:
        self._timeout_log = timeout_log
        self._consumer = consumer
        self._deliveries = consumer.deliveries
        self.isolator = isolator
        self._policies = policies
        self._run_queue = run_queue
        self._is_group_order_enabled = is_group_order_enabled
        self._was_last_suspect = False  # whether the last delivery written was a suspect
        self._last_by_group: dict[tuple[int, str], Delivery] = {}
        self._blocked_delivery: Delivery | None = None  # waits for the previous message of its group
        self._settled_count_when_blocked = 0
        self._cancel_timeout: CancelTimer | None = None

    def try_admit(self, delivery: Delivery) -> bool:
        """Return whether `delivery`, the oldest unwritten one, may be written now. If so, it must be."""
        group_id = delivery.message.envelope.group_id
        if group_id is not None and self._is_group_order_enabled and not self._admit_grouped(delivery, group_id):
            return False
        if self._blocked_delivery is not None:
            self._stop_timer()
        if self._was_last_suspect or is_suspect(delivery):
            if not self.isolator.try_admit(self._consumer, delivery):
                return False
            self._was_last_suspect = is_suspect(delivery)
        return True

    def _admit_grouped(self, delivery: Delivery, group_id: str) -> bool:
        destination = delivery.message.envelope.destination
        if not destination.is_queue or self._policies.get_policy(destination).redelivery is None:
            return True
        key = (delivery.source.queue_id, group_id)
        previous = self._last_by_group.get(key)
        # An acknowledgement in an open transaction is not settled: it can be rolled back.
        if previous is not None and previous is not delivery and not previous.is_settled:
            self._block_delivery(delivery)
            return False
        if len(self._last_by_group) > 2 * self._deliveries.get_unsettled_count():
            self._last_by_group = {group: last for group, last in self._last_by_group.items() if not last.is_settled}
        self._last_by_group[key] = delivery
        return True

    def _block_delivery(self, delivery: Delivery) -> None:
        """The timeout restarts whenever the client settles a delivery."""
        if delivery is not self._blocked_delivery or self._deliveries.settled_count != self._settled_count_when_blocked:
            self._stop_timer()
            self._blocked_delivery = delivery
            self._settled_count_when_blocked = self._deliveries.settled_count
            self._cancel_timeout = self._run_queue.runtime.call_later(GROUP_TIMEOUT_MS, self._disable_group_order)

    def _stop_timer(self) -> None:
        self._blocked_delivery = None
        if self._cancel_timeout is not None:
            self._cancel_timeout()
            self._cancel_timeout = None

    def stop(self) -> None:
        self._stop_timer()
        self.isolator.remove_blocked_consumer(self._consumer)

    def close(self) -> None:
        """The garbage collector does not track deliveries, so the gate must not stay in a cycle with them."""
        self.stop()
        self._last_by_group = {}
        for delivery in self._deliveries.list_unsettled():
            self.isolator.remove_suspect(delivery)

    def _disable_group_order(self) -> None:
        assert self._blocked_delivery is not None
        self._timeout_log.warn(
            "a consumer of %s settled no message for %d ms; it now receives several messages of a group at a time, "
            "so a retry can reorder a group. Acknowledge each message, or remove the redelivery policy",
            self._blocked_delivery.message.envelope.destination,
            GROUP_TIMEOUT_MS,
            key=self._blocked_delivery.message.envelope.destination.qualified_name,
        )
        self._is_group_order_enabled = False
        self._last_by_group = {}
        self._stop_timer()
        self._run_queue.schedule(self._consumer)
