"""Records the clients' sends and deliveries during fault injection, and checks the replication invariants."""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class ConfirmedSend(NamedTuple):
    """A confirmed send. `connection` is None for a failover client; otherwise it identifies a single-broker one."""

    body: str
    sent_s: float
    confirmed_s: float
    connection: tuple[int, int] | None = None  # broker index, connection count


@dataclass
class History:
    """All sends and deliveries of one run."""

    attempted: set[str] = field(default_factory=set)
    confirmed: list[ConfirmedSend] = field(default_factory=list)
    backlog: list[str] = field(default_factory=list)  # contents of the queue that is read only at the end
    deliveries: list[tuple[str, bool]] = field(default_factory=list)  # (body, is_redelivered), from the work queue

    def find_violations(self) -> dict[str, list[str]]:
        received = {*self.backlog, *(body for body, _ in self.deliveries)}
        cases_by_invariant = {
            "confirmed and lost": [send.body for send in self.confirmed if send.body not in received],
            "stored twice": [body for body, count in Counter(self.backlog).items() if count > 1],
            "delivered again, unmarked": self._find_unmarked_duplicates(),
            "never sent": sorted(received - self.attempted),
            "two leaders confirming": self._find_leader_overlaps(),
        }
        return {invariant: cases for invariant, cases in cases_by_invariant.items() if cases}

    def _find_unmarked_duplicates(self) -> list[str]:
        seen, duplicates = set(), []
        for body, is_redelivered in self.deliveries:
            if body in seen and not is_redelivered:
                duplicates.append(body)
            seen.add(body)
        return duplicates

    def _find_leader_overlaps(self) -> list[str]:
        """A connection ends with its broker's term, so no other broker may confirm entirely within it."""
        by_connection = defaultdict(list)
        pinned = sorted((send for send in self.confirmed if send.connection), key=lambda send: send.sent_s)
        for send in pinned:
            by_connection[send.connection].append(send)
        overlaps = []
        for (broker, _), sends in by_connection.items():
            for other in pinned[bisect_right(pinned, sends[0].confirmed_s, key=lambda send: send.sent_s) :]:
                if other.sent_s >= sends[-1].sent_s:
                    break
                if other.connection[0] != broker and other.confirmed_s < sends[-1].sent_s:
                    overlaps.append(f"broker {other.connection[0]} confirmed {other.body} while {broker} still did")
                    break
        return overlaps
