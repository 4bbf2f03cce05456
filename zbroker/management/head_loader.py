"""Loads the first message of each recovered backlog, so that statistics can report its age and size."""

from itertools import chain

from zbroker.eventloop.futures import Future, spawn
from zbroker.eventloop.run_queue import RunQueue
from zbroker.management.batching import map_batches
from zbroker.queue.paged_list import PageState
from zbroker.queue.queue import Queue
from zbroker.queue.shard import Shard
from zbroker.queue.stats import find_unread_heads

_LOAD_TIMEOUT_MS = 1000


class HeadLoader:
    """Loads one message at a time, so that consumers' loads do not wait behind those of thousands of queues."""

    def __init__(self, run_queue: RunQueue, shard: Shard) -> None:
        self._run_queue = run_queue
        self._shard = shard
        self._is_loading = False

    async def load_heads(self) -> None:
        """Return within `_LOAD_TIMEOUT_MS`, so that a stalled store cannot block the caller. Loading continues."""
        if self._is_loading:
            return
        batches = await map_batches(
            self._run_queue, self._shard.queues.values(), lambda batch: list(filter(find_unread_heads, batch))
        )
        queues = list(chain.from_iterable(batches))
        if queues and not self._is_loading:
            self._is_loading = True
            done_future = Future()
            cancel_timer = self._run_queue.runtime.call_later(_LOAD_TIMEOUT_MS, done_future.set_result_if_pending)
            spawn(self._load_queues(queues, done_future))
            await done_future
            cancel_timer()

    async def _load_queues(self, queues: list[Queue], done_future: Future) -> None:
        for queue in queues:
            for paged_list in find_unread_heads(queue):
                if paged_list.pages and paged_list.pages[0].state is PageState.UNREAD:
                    load_future = queue.wait_for_page_load()
                    paged_list.pages[0].loads_head_only = True
                    queue.backlog.load_page(paged_list, paged_list.pages[0])
                    await load_future
        self._is_loading = False
        done_future.set_result_if_pending()
