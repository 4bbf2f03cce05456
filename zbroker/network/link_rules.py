"""Applies a connector's destination filters and hop limits to messages and demand."""

from functools import cached_property

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from zbroker.config.network import MAX_HOPS
from zbroker.ipc.demand import Advertisement, Demand, TopicRule
from zbroker.model.destination import Destination, parse_destination
from zbroker.model.wildcards import intersect_patterns, matches_pattern
from zbroker.network.frames import LinkOptions, encode


def compute_digest(value: object) -> int:
    """Return a non-zero hash of `value` that is identical on every broker."""
    return xxh3_64_intdigest(encode(value)) >> 2 | 1


def _get_hop_limit(ttl: int) -> int:
    return MAX_HOPS if ttl < 0 else min(ttl, MAX_HOPS)


def _parse_patterns(texts: tuple[str, ...]) -> list[Destination]:
    return [part for text in texts for part in parse_destination(text).get_parts()]


class LinkRules:
    """Decides which destinations and advertisements may cross a link with the given options."""

    def __init__(self, options: LinkOptions) -> None:
        """Raises InvalidDestinationError if a pattern in `options` is invalid."""
        self.options = options
        self.message_ttl = _get_hop_limit(options.message_ttl)
        # Messages could not reach demand that is more than message_ttl hops away.
        self.max_demand_hops = min(self.message_ttl, _get_hop_limit(options.consumer_ttl))
        self._excluded = _parse_patterns(options.excluded)
        self._static = _parse_patterns(options.static)
        self._included: list[Destination] | None = None
        if options.static_bridge or options.included:
            self._included = self._static + ([] if options.static_bridge else _parse_patterns(options.included))

    @cached_property
    def return_rules(self) -> LinkRules:
        """The rules for returned messages.

        A return reverses a hop, so no TTL applies. Static destinations are forwarded regardless of consumers, so they
        are never returned.
        """
        options = self.options
        excluded = options.excluded + options.static
        return LinkRules(replace(options, message_ttl=-1, consumer_ttl=-1, excluded=excluded, bridge_temporary=False))

    def allows_destination(self, destination: Destination) -> bool:
        if destination.is_temporary:
            return self.options.bridge_temporary and not self.options.static_bridge
        if any(matches_pattern(pattern, destination) for pattern in self._excluded):
            return False
        return self._included is None or any(matches_pattern(pattern, destination) for pattern in self._included)

    def filter_advertisement(self, advertisement: Advertisement) -> list[Advertisement]:
        """Return the parts of `advertisement` that may cross the link."""
        demand = advertisement.demand
        if not demand.destination:
            return [advertisement] if len(advertisement.path) <= max(self.max_demand_hops, 1) else []
        if (
            len(advertisement.path) > self.max_demand_hops
            or (demand.durable_id and self.options.dynamic_only)
            or (self.options.static_bridge and not demand.is_static)
        ):
            return []
        return [replace(advertisement, demand=part) for part in self._narrow_demand(demand)]

    def build_static_advertisements(self, broker: str) -> list[Advertisement]:
        demands = [Demand(broker, pattern.qualified_name, is_static=True) for pattern in self._static]
        return [Advertisement(part, (broker,), 1) for demand in demands for part in self._narrow_demand(demand)]

    def _narrow_demand(self, demand: Demand) -> list[Demand]:
        demand_pattern = parse_destination(demand.destination)
        if not demand_pattern.is_wildcard:
            return [demand] if self.allows_destination(demand_pattern) else []
        narrowed: dict[Demand, None] = {}
        for pattern in (
            [demand_pattern]
            if self._included is None
            else [intersect_patterns(demand_pattern, rule_pattern) for rule_pattern in self._included]
        ):
            if pattern is None:
                continue
            exclusions = {
                exclusion.qualified_name
                for rule_pattern in self._excluded
                if (exclusion := intersect_patterns(pattern, rule_pattern)) is not None
            }
            if pattern == demand_pattern and exclusions <= set(demand.excluded):
                return [demand]
            if pattern.qualified_name not in exclusions:
                excluded = tuple(sorted(exclusions.union(demand.excluded)))
                part = replace(
                    demand, destination=pattern.qualified_name, excluded=excluded, narrowed_from=compute_digest(demand)
                )
                narrowed[part] = None
        return list(narrowed)

    def build_topic_rules(self) -> list[TopicRule]:
        """Return the include and exclude rules for topics. A topic that matches none may cross."""
        rules = [TopicRule(pattern.qualified_name, (), False) for pattern in self._excluded if not pattern.is_queue]
        if self._included is not None:
            rules += [TopicRule(pattern.qualified_name, (), True) for pattern in self._included if not pattern.is_queue]
            rules.append(TopicRule("topic://>", (), False))
        return rules
