"""A size-limited cache for per-instance state. A pure function of its arguments uses `functools.lru_cache`."""

from typing import final


@final
class BoundedCache[K, V]:
    """Empties itself when the total weight would exceed `max_weight`. Unlike LRU, a hit costs only a dict lookup."""

    def __init__(self, max_weight: int) -> None:
        self._max_weight = max_weight
        self._weight = 0
        self._values: dict[K, V] = {}

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: K) -> V | None:
        return self._values.get(key)

    def put(self, key: K, value: V, weight: int = 1) -> V:
        """Store and return `value`. A replaced or discarded entry's weight counts until the next `clear`."""
        if self._weight + weight > self._max_weight:
            self.clear()
        self._weight += weight
        self._values[key] = value
        return value

    def discard(self, key: K) -> None:
        self._values.pop(key, None)

    def clear(self) -> None:
        self._values.clear()
        self._weight = 0
