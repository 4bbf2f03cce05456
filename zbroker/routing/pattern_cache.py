"""A cache of values that are derived from destination names, and invalidated by name or pattern."""

from typing import Final, final

from zbroker.model.destination import Destination
from zbroker.model.wildcards import DestinationTree, estimate_key_bytes

_ENTRY_BYTES: Final = 1024
_MAX_SINGLE_REMOVALS: Final = 2048  # beyond this, removing values one by one would stall the worker


@final
class PatternCache[V]:
    """Empties itself when it would exceed `max_bytes`. Invalidation costs only as much as the values it removes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.size_bytes = 0
        self._values: dict[str, V] = {}
        self._dependencies: dict[str, tuple[list[Destination], int]] = {}  # with the value's size, by key
        self._keys_by_dependency: DestinationTree[str] = DestinationTree()

    def get(self, key: str) -> V | None:
        return self._values.get(key)

    def put(self, key: str, value: V, dependencies: list[Destination], value_bytes: int) -> V:
        """Store and return `value`. `key` is absent, and `dependencies` has no duplicates."""
        size_bytes = _ENTRY_BYTES + value_bytes + sum([estimate_key_bytes(name) for name in dependencies])
        if self.size_bytes + size_bytes > self._max_bytes:
            self.clear()
        self.size_bytes += size_bytes
        self._values[key] = value
        self._dependencies[key] = (dependencies, size_bytes)
        for dependency in dependencies:
            self._keys_by_dependency.add(dependency, key)
        return value

    def invalidate(self, pattern: Destination) -> bool:
        """Remove the values that depend on a name that `pattern` matches. Return whether there were any."""
        keys = self._keys_by_dependency.find_covered_by(pattern)
        if len(keys) > _MAX_SINGLE_REMOVALS:
            self.clear()
        else:
            for key in dict.fromkeys(keys):
                dependencies, size_bytes = self._dependencies.pop(key)
                del self._values[key]
                self.size_bytes -= size_bytes
                for dependency in dependencies:
                    self._keys_by_dependency.remove(dependency, key)
        return bool(keys)

    def clear(self) -> None:
        self.size_bytes = 0
        self._values = {}
        self._dependencies = {}
        self._keys_by_dependency = DestinationTree()
