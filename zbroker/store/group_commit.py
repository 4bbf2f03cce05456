"""Group commit: briefly delays a commit for synchronous senders that were just confirmed and will send again.

Without the delay, such senders split into two alternating groups, and each send waits for two syncs. A worker applies
it to its connections, and the store to its workers.
"""

from typing import Final, final

_DELAY_PER_SENDER_S: Final = 0.0001  # to confirm one sender and read its next message
_MAX_DELAY_S: Final = 0.005
_MAX_ROUNDS_IGNORED: Final = 256


@final
class SenderBackoff:
    """Per-sender backoff. Each missed commit window raises `rounds_to_ignore`, up to 256."""

    def __init__(self) -> None:
        self.rounds_to_ignore = 2  # many connections send only once
        self.penalty_rounds = 0


@final
class GroupCommit:
    """Tracks the senders that the next commit waits for, and computes the delay. The caller supplies the time."""

    def __init__(self) -> None:
        self._expected_senders: set[SenderBackoff] = set()
        self._on_time_senders: list[SenderBackoff] = []
        self._arrived_senders: set[SenderBackoff] = set()
        self._commit_started_s = 0.0
        self._synced_s = 0.0
        self._delay_s = 0.0

    def begin_commit(self, now_s: float) -> int:
        """Start a commit, penalize the expected senders that timed out, and return how many arrived on time."""
        self._commit_started_s = now_s
        if self._expected_senders:
            if self.get_remaining_delay_s(now_s) <= 0:
                for backoff in self._expected_senders:
                    backoff.rounds_to_ignore = backoff.penalty_rounds = min(
                        backoff.penalty_rounds * 4 or 1, _MAX_ROUNDS_IGNORED
                    )
            self._expected_senders.clear()
        on_time_count = len(self._on_time_senders)
        # A sender that is alone in a commit gained nothing from the delay, so its penalty is not reduced.
        if len(self._arrived_senders) > 1:
            for backoff in self._on_time_senders:
                backoff.penalty_rounds //= 2
        self._on_time_senders.clear()
        self._arrived_senders.clear()
        return on_time_count

    def record_sync(self, now_s: float) -> None:
        self._synced_s = now_s
        self._delay_s = (now_s - self._commit_started_s) / 2

    def expect_sender(self, backoff: SenderBackoff, sender_count: int) -> None:
        """Expect another send from a confirmed, idle connection, or from a worker with `sender_count` of them."""
        if backoff.rounds_to_ignore:
            backoff.rounds_to_ignore -= 1
        elif backoff not in self._expected_senders:
            self._expected_senders.add(backoff)
            self._delay_s += sender_count * _DELAY_PER_SENDER_S

    def record_arrival(self, backoff: SenderBackoff, now_s: float) -> None:
        self._arrived_senders.add(backoff)
        if backoff in self._expected_senders and self.get_remaining_delay_s(now_s) > 0:
            self._expected_senders.remove(backoff)
            self._on_time_senders.append(backoff)

    def get_remaining_delay_s(self, now_s: float) -> float:
        """Return the remaining delay of the next commit. Zero or less means that it is due."""
        return self._synced_s + min(self._delay_s, _MAX_DELAY_S) - now_s if self._expected_senders else 0.0
