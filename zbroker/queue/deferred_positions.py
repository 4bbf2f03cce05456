"""An index of the messages that a consumer skipped because their group was suspended for a retry."""

import heapq
from array import array
from typing import Final, final

from zbroker.queue.memory_account import MemoryAccount

_GROUP_BYTES: Final = 400  # object overhead for each group
_POSITION_BYTES: Final = 8


@final
class _GroupPositions:
    """The ascending positions of one group's skipped messages."""

    def __init__(self) -> None:
        self.positions: array[int] = array("q")
        self.head_index = 0  # earlier positions have been revisited
        self.is_suspended = True
        self.is_in_heap = False


@final
class DeferredPositions:
    """One consumer's skipped positions in one paged list. All are before its cursor.

    A resumed group's positions are revisited before the scan continues, so a retry does not rescan the backlog.
    """

    def __init__(self, account: MemoryAccount) -> None:
        self._account = account
        self._charged_bytes = 0
        self._groups: dict[str, _GroupPositions] = {}
        self._resumed_heads: list[tuple[int, str]] = []  # a min-heap of (next position, group id)

    def try_add(self, group_id: str, position: int) -> bool:
        """Record a position of a suspended group. Return False if the memory account is over half full."""
        if not self._account.has_capacity(self._account.capacity_bytes // 2):
            return False
        group = self._groups.get(group_id)
        if group is None:
            group = self._groups[group_id] = _GroupPositions()
            self._charge(_GROUP_BYTES + len(group_id))
        group.positions.append(position)
        self._charge(_POSITION_BYTES)
        return True

    def set_suspended(self, group_id: str, is_suspended: bool) -> None:
        group = self._groups.get(group_id)
        if group is not None:
            group.is_suspended = is_suspended
            if not is_suspended and not group.is_in_heap:
                group.is_in_heap = True
                heapq.heappush(self._resumed_heads, (group.positions[group.head_index], group_id))

    def peek_position(self) -> int:
        """Return the lowest position of a resumed group, or -1."""
        while self._resumed_heads:
            position, group_id = self._resumed_heads[0]
            group = self._groups[group_id]
            if not group.is_suspended:
                return position
            group.is_in_heap = False
            heapq.heappop(self._resumed_heads)
        return -1

    def remove_position(self) -> None:
        """Remove the position that `peek_position` returned."""
        group_id = heapq.heappop(self._resumed_heads)[1]
        group = self._groups[group_id]
        group.head_index += 1
        if 2 * group.head_index >= len(group.positions):
            del group.positions[: group.head_index]
            self._charge(-_POSITION_BYTES * group.head_index)
            group.head_index = 0
        if group.positions:
            heapq.heappush(self._resumed_heads, (group.positions[group.head_index], group_id))
        else:
            del self._groups[group_id]
            self._charge(-_GROUP_BYTES - len(group_id))

    def clear(self) -> int:
        """Remove all positions. Return the lowest, or -1."""
        heads = [group.positions[group.head_index] for group in self._groups.values()]
        self._groups = {}
        self._resumed_heads = []
        self._charge(-self._charged_bytes)
        return min(heads) if heads else -1

    def _charge(self, delta_bytes: int) -> None:
        self._charged_bytes += delta_bytes
        if delta_bytes > 0:
            self._account.charge(delta_bytes)
        else:
            self._account.release(-delta_bytes)
