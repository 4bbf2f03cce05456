"""Detects slow consumers by polling, and reports or aborts them as their policies require."""

from typing import Final, final

from zbroker.config.policies import PolicyResolver
from zbroker.config.settings import DestinationPolicy, Settings
from zbroker.eventloop.futures import gather, spawn
from zbroker.ipc.commands import CheckBacklog
from zbroker.ipc.worker_channels import WorkerChannels
from zbroker.model.destination import Destination, is_advisory
from zbroker.model.errors import InvalidRequestError
from zbroker.services.events import BrokerEvents, ClientResource
from zbroker.session.consumer import Consumer
from zbroker.session.session import Session
from zbroker.util.rate_limited_log import RateLimitedLog

_POLL_INTERVAL_MS: Final = 250
_MAX_ADVISED_DESTINATIONS: Final = 256
_CHECK_COST: Final = 4  # in `TimeSlice` units


def _is_monitored(policy: DestinationPolicy) -> bool:
    return policy.ack_timeout_ms > 0 or policy.slow_consumer_timeout_ms > 0 or policy.advisory_for_slow_consumers


@final
class _ConsumerProgress:
    """What the previous polls observed of one consumer. A time is None while its condition does not hold."""

    def __init__(self) -> None:
        self.ack_count = 0
        self.unacknowledged_since_ms: int | None = None
        self.slow_since_ms: int | None = None
        self.is_reported = False


@final
class SlowConsumerMonitor:
    """Polls the consumers of one worker's clients, and only while some policy requires it."""

    def __init__(
        self, policies: PolicyResolver, channels: WorkerChannels, sessions: dict[int, Session], events: BrokerEvents
    ) -> None:
        self._policies = policies
        self._channels = channels
        self._sessions = sessions
        self._events = events
        self._log = RateLimitedLog(channels.run_queue.runtime.now_ms)
        self._progress: dict[Consumer, _ConsumerProgress] = {}
        self._is_enabled = False
        self._is_running = False

    def apply_policies(self, settings: Settings) -> None:
        self._is_enabled = any(_is_monitored(policy) for policy in settings.policies)
        if self._is_enabled and not self._is_running:
            self._is_running = True
            spawn(self._run_polls())

    async def _run_polls(self) -> None:
        while self._is_enabled:
            await self._channels.run_queue.runtime.sleep(_POLL_INTERVAL_MS)
            await self._poll_consumers()
        self._progress = {}
        self._is_running = False

    async def _poll_consumers(self) -> None:
        run_queue = self._channels.run_queue
        previous_progress, self._progress = self._progress, {}
        for session in list(self._sessions.values()):
            is_network_connector = session.publish_controller.is_forwarded_separately is not None  # exempt, like a link
            for consumer in [] if is_network_connector else session.list_consumers():
                spec = consumer.spec
                policy = self._policies.get_policy(spec.destination)
                if _is_monitored(policy) and not spec.browse and not is_advisory(spec.destination):
                    progress = self._progress[consumer] = previous_progress.get(consumer) or _ConsumerProgress()
                    await self._check_consumer(session, consumer, policy, progress)
                if run_queue.time_slice.charge(_CHECK_COST):
                    await run_queue.wait_for_next_slice()

    async def _check_consumer(
        self, session: Session, consumer: Consumer, policy: DestinationPolicy, progress: _ConsumerProgress
    ) -> None:
        is_slow = consumer.is_output_blocked()
        if not is_slow and consumer.is_prefetch_full():
            is_slow = await self._has_backlog(consumer)
        if session.is_closing or not consumer.is_active():
            return
        now_ms = int(self._channels.run_queue.runtime.monotonic_s() * 1000)
        has_progress = consumer.get_ack_count() != progress.ack_count
        progress.ack_count = consumer.get_ack_count()
        is_ack_due = policy.abort_idle_consumers or consumer.is_holding_messages()
        progress.unacknowledged_since_ms = _update_start_time(
            progress.unacknowledged_since_ms, is_ack_due, has_progress, now_ms
        )
        progress.slow_since_ms = _update_start_time(progress.slow_since_ms, is_slow, has_progress, now_ms)
        abort_reason = ""
        if _has_timed_out(progress.unacknowledged_since_ms, policy.ack_timeout_ms, now_ms):
            abort_reason = f"it acknowledged no message for {policy.ack_timeout_ms:,} ms (ack_timeout_ms)"
        elif _has_timed_out(progress.slow_since_ms, policy.slow_consumer_timeout_ms, now_ms):
            abort_reason = (
                f"it accepted no message for {policy.slow_consumer_timeout_ms:,} ms (slow_consumer_timeout_ms)"
            )
        if session.is_input_paused():
            abort_reason = ""  # acknowledgements may be waiting in the unread input
        if policy.advisory_for_slow_consumers and (is_slow or abort_reason) and not progress.is_reported:
            for destination in _list_advised_destinations(consumer):
                self._events.publish_slow_consumer(
                    ClientResource("Consumer", consumer.spec.consumer_id, destination, consumer.get_advisory_fields)
                )
        progress.is_reported = is_slow
        if abort_reason:
            self._abort_consumer(session, consumer, policy, abort_reason)

    async def _has_backlog(self, consumer: Consumer) -> bool:
        queue_ids_by_worker: dict[int, list[int]] = {}
        for attachment in consumer.attachments.values():
            queue_ids_by_worker.setdefault(attachment.worker_index, []).append(attachment.queue_id)
        responses = [
            self._channels.request(worker_index, CheckBacklog(queue_ids))
            for worker_index, queue_ids in queue_ids_by_worker.items()
        ]
        return any(await gather(responses))

    def _abort_consumer(self, session: Session, consumer: Consumer, policy: DestinationPolicy, reason: str) -> None:
        description = f"consumer {consumer.spec.consumer_id!r} of {consumer.spec.destination} was aborted: {reason}"
        self._log.warn("%s", description, key=consumer.spec.consumer_id)
        if policy.abort_connection or not session.listener.try_abort_consumer(consumer):
            session.close_with_error(InvalidRequestError(description))


def _list_advised_destinations(consumer: Consumer) -> list[Destination]:
    """A wildcard or composite consumer is reported for the destinations of its oldest unacknowledged messages."""
    destination = consumer.spec.destination
    if not destination.is_wildcard and not destination.is_composite:
        return [destination]
    sources = {delivery.message.envelope.destination: None for delivery in consumer.deliveries.list_unsettled()}
    return list(sources)[:_MAX_ADVISED_DESTINATIONS] or [destination]


def _update_start_time(start_ms: int | None, is_condition_met: bool, has_progress: bool, now_ms: int) -> int | None:
    if not is_condition_met:
        return None
    return now_ms if start_ms is None or has_progress else start_ms


def _has_timed_out(start_ms: int | None, timeout_ms: int, now_ms: int) -> bool:
    return start_ms is not None and 0 < timeout_ms <= now_ms - start_ms
