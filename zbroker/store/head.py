"""The `head` file, which stores a sequence up to which the journal is known to be synced.

The value may lag, but is never ahead. It lets recovery distinguish a truncated journal from a shorter one.
"""

from zbroker.store.disk import Disk, read_file
from zbroker.store.segment import unwrap_header, wrap_header

HEAD_FILE_NAME = "head"


def encode_head(synced_sequence: int) -> bytes:
    """The result is smaller than a sector, so overwriting it in place is atomic."""
    return wrap_header(synced_sequence.to_bytes(8, "little"))


def read_head(disk: Disk, directory: str) -> int:
    path = f"{directory}/{HEAD_FILE_NAME}"
    return int.from_bytes(unwrap_header(path, read_file(disk, path)), "little")
