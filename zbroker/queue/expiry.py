"""The limits that pace expiry, which often stores a message again as a dead letter or a scheduled delivery."""

from typing import Final

from zbroker.ipc.store_client import StoreClient

EXPIRY_BATCH_BYTES: Final = 2 << 20
MAX_REWRITE_COPIES: Final = 2  # a repeating job writes its delivery and its next occurrence
MAX_SYSTEM_BACKLOG_BYTES: Final = 8 << 20


def can_rewrite(store: StoreClient, size_bytes: int) -> bool:
    """Whether expired messages of `size_bytes` may leave their queue now, to be stored again."""
    return (
        not store.space.is_growth_blocked
        and store.system_backlog_bytes < MAX_SYSTEM_BACKLOG_BYTES
        and store.space.can_write(MAX_REWRITE_COPIES * size_bytes)
    )
