"""Splits long admin operations into batches that run in time slices, so that the worker serves clients between them."""

from collections.abc import Callable, Iterable

from zbroker.eventloop.run_queue import RunQueue

_ITEM_COST = 4  # in the units of `TimeSlice`
_BATCH_COST = 1000


async def map_batches[T, R](
    run_queue: RunQueue,
    items: Iterable[T],
    process_batch: Callable[[tuple[T, ...]], R],
    count_children: Callable[[T], int] = lambda _item: 0,
) -> list[R]:
    """Process a snapshot of `items`. `count_children` returns how many further objects are visited for an item."""
    results: list[R] = []
    snapshot = tuple(items)
    start_index = batch_cost = 0
    for end_index, item in enumerate(snapshot, 1):
        batch_cost += _ITEM_COST + count_children(item)
        if batch_cost >= _BATCH_COST or end_index == len(snapshot):
            results.append(process_batch(snapshot[start_index:end_index]))
            if run_queue.time_slice.charge(batch_cost):
                await run_queue.wait_for_next_slice()
            start_index, batch_cost = end_index, 0
    return results
