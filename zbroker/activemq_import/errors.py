"""The errors that abort an import."""

from pathlib import Path
from typing import Final

from zbroker.model.errors import BrokerError
from zbroker.store.errors import StoreError

# What decoding raises for malformed bytes, before the caller adds the file and offset.
DECODING_ERRORS: Final = (ValueError, IndexError, OverflowError, BrokerError)


class SourceDamagedError(StoreError):
    """One of ActiveMQ's files is damaged, missing or of an unknown format."""


def build_damage_error(path: Path, offset: int, reason: str) -> SourceDamagedError:
    remedy = "Restore the file from a backup, or start and stop ActiveMQ on a copy of the directory and import that"
    if path.suffix == ".data":
        remedy = "This file is only an index: without it, the import replays the whole journal"
    return SourceDamagedError(f"{path} at offset {offset}: {reason}; nothing was imported. {remedy}")
