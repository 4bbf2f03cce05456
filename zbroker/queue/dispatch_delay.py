"""Delays a queue's dispatch after its first consumer attaches, so that later consumers get a share of the backlog."""

from typing import Final, final

from zbroker.config.settings import DestinationPolicy
from zbroker.eventloop.run_queue import CancelTimer, DeferredTask, RunQueue
from zbroker.queue.dispatch import Dispatcher

_DEFAULT_TIMEOUT_MS: Final = 1000


@final
class DispatchDelay:
    """One delay, which starts on construction. It ends at its timeout or at `consumers_before_dispatch` consumers."""

    def __init__(
        self, policy: DestinationPolicy, dispatcher: Dispatcher, run_queue: RunQueue, queue_task: DeferredTask
    ) -> None:
        self._required_count: int = policy.consumers_before_dispatch
        self._dispatcher = dispatcher
        self._run_queue = run_queue
        self._queue_task = queue_task
        self._cancel_timer: CancelTimer | None = run_queue.runtime.call_later(
            policy.time_before_dispatch_ms or _DEFAULT_TIMEOUT_MS, self._on_timeout
        )
        dispatcher.is_delayed = True

    def update_consumer_count(self, consumer_count: int) -> None:
        if self._cancel_timer is not None and (not consumer_count or 0 < self._required_count <= consumer_count):
            self._cancel_timer()
            self._on_timeout()

    def _on_timeout(self) -> None:
        self._cancel_timer = None
        self._dispatcher.is_delayed = False
        self._run_queue.schedule(self._queue_task)
