"""Compares journals by their history of leader terms, since sequences alone cannot detect divergence."""

import msgspec

from zbroker.store.replica_identity import Term

MAX_TERMS = 4096


class CommitIndex(msgspec.Struct, frozen=True, array_like=True):
    """The last record known to be confirmed, and its term. It may lag, but is never ahead."""

    epoch: int = 0
    token: int = 0
    sequence: int = 0


def contains_commit_index(history: list[Term], sequence: int, commit_index: CommitIndex) -> bool:
    """Return whether a journal with `history` that ends at `sequence` has every record up to `commit_index`."""
    if not commit_index.sequence:
        return True
    for term in reversed(history):
        if term.token == commit_index.token:
            return commit_index.sequence <= sequence
        sequence = term.base_sequence
    return len(history) >= MAX_TERMS and commit_index.epoch < history[0].epoch
