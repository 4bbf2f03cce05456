"""Deletes the durable subscriptions that have been offline for `offline_durable_timeout_ms`."""

import logging
from typing import Final

from zbroker.model.errors import InvalidRequestError
from zbroker.queue.queue import QueueRole
from zbroker.queue.shard import Shard
from zbroker.routing.catalog import Catalog
from zbroker.services.destination_manager import DestinationManager

_log: Final = logging.getLogger("zbroker")
_SWEEPS_PER_TIMEOUT: Final = 10
_MIN_SWEEP_INTERVAL_MS: Final = 100
_MAX_SWEEP_INTERVAL_MS: Final = 60_000


async def delete_offline_subscriptions(
    timeout_ms: int, shard: Shard, catalog: Catalog, destinations: DestinationManager
) -> None:
    """Sweep the subscriptions of `shard` periodically. It never returns."""
    run_queue = shard.run_queue
    interval_ms = min(max(timeout_ms // _SWEEPS_PER_TIMEOUT, _MIN_SWEEP_INTERVAL_MS), _MAX_SWEEP_INTERVAL_MS)
    while True:
        await run_queue.runtime.sleep(interval_ms)
        for queue in list(shard.queues.values()):
            if queue.role is QueueRole.DURABLE_SUBSCRIPTION and queue.get_offline_ms() >= timeout_ms:
                entry = catalog.entries_by_queue_id.get(queue.id)
                if entry is not None and await _try_delete(destinations, entry.key):
                    _log.info(
                        "deleted durable subscription %r of client id %r after offline_durable_timeout_ms (%d)",
                        entry.definition.subscription,
                        entry.definition.owner,
                        timeout_ms,
                    )
            if run_queue.time_slice.charge():
                await run_queue.wait_for_next_slice()


async def _try_delete(destinations: DestinationManager, key: str) -> bool:
    try:
        return await destinations.delete(key)
    except InvalidRequestError:  # a consumer has attached meanwhile
        return False
