"""Resolves the policy of a destination by the most specific matching pattern."""

from zbroker.config.settings import DeadLetterSettings, DestinationPolicy, Settings
from zbroker.model.destination import Destination, parse_destination
from zbroker.model.errors import ConfigurationError
from zbroker.model.wildcards import DestinationTree, matches_pattern
from zbroker.util.bounded_cache import BoundedCache

_MAX_CACHE_ENTRIES = 16_384
_DEFAULT_POLICY = DestinationPolicy()


class PolicyResolver:
    """Finds and caches the `DestinationPolicy` of each destination."""

    def __init__(self, settings: Settings) -> None:
        self.apply_settings(settings)

    def apply_settings(self, settings: Settings) -> None:
        self._patterns = PatternMap(
            {part: policy for policy in settings.policies for part in parse_destination(policy.destination).get_parts()}
        )
        self._cache: BoundedCache[str, DestinationPolicy] = BoundedCache(_MAX_CACHE_ENTRIES)

    def clear_cache(self) -> None:
        self._cache.clear()

    def get_policy(self, destination: Destination) -> DestinationPolicy:
        """A wildcard matches only policies that cover all its names. A composite uses the policy of its first part."""
        policy = self._cache.get(destination.qualified_name)
        if policy is None:
            policy = self._patterns.find_best_match(destination.get_parts()[0]) or _DEFAULT_POLICY
            self._cache.put(destination.qualified_name, policy)
        return policy


def parse_patterns(text: str) -> list[Destination]:
    """Parse the `destination` of a policy or a grant. Raises BrokerError."""
    patterns = parse_destination(text).get_parts()
    for pattern in patterns:
        if pattern.is_temporary and pattern.name != ">":
            raise ConfigurationError(f"temporary names are made at run time; write {pattern.kind.value}://>")
    return patterns


def collect_dead_letter_settings(settings: Settings) -> set[DeadLetterSettings]:
    return {policy.dead_letters for policy in (_DEFAULT_POLICY, *settings.policies)}


def get_blocking_threshold_bytes(policy: DestinationPolicy) -> int:
    return policy.memory_limit_bytes if policy.producer_flow_control else 0


class PatternMap[T]:
    """Finds the value of the most specific pattern that covers a destination."""

    def __init__(self, values: dict[Destination, T]) -> None:
        self._values = values
        self._tree: DestinationTree[Destination] = DestinationTree()
        for pattern in values:
            self._tree.add(pattern, pattern)

    def find_best_match(self, destination: Destination) -> T | None:
        """Return the value of the most specific pattern that covers `destination`, or None."""
        if destination.is_temporary:
            return self._values.get(Destination(destination.kind, ">"))
        candidates = [
            pattern for pattern in self._tree.find_covering(destination) if _covers_pattern(pattern, destination)
        ]
        most_specific = [
            pattern
            for pattern in candidates
            if not any(_covers_pattern(pattern, other) and not _covers_pattern(other, pattern) for other in candidates)
        ]
        # As in ActiveMQ, a tie between patterns is broken alphabetically.
        return self._values[min(most_specific, key=lambda pattern: pattern.name)] if most_specific else None


def _covers_pattern(outer: Destination, inner: Destination) -> bool:
    """Return whether `outer` matches every name that `inner` matches."""
    outer_elements, inner_elements = outer.name.split("."), inner.name.split(".")
    if ">" in inner_elements and ">" not in outer_elements[: inner_elements.index(">") + 1]:
        return False
    return matches_pattern(outer, inner)
