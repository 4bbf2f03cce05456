"""The path-vector routing table: all known demand and the best path to each.

Every worker has a full replica, updated by broadcasts. An advertisement lists every broker on its path, and a broker
rejects one that lists itself, so paths have no loops.
"""

from collections.abc import Callable
from typing import NamedTuple

from zbroker.ipc.demand import Advertisement, Demand
from zbroker.model.destination import Destination, parse_destination
from zbroker.model.selector import parse_selector
from zbroker.model.wildcards import DestinationScope, DestinationTree
from zbroker.network.journal_records import LinkName
from zbroker.routing.catalog import Catalog, RemoteSubscriber, get_forwarding_queue

LOCAL_LINK_ID = -1  # pseudo link id for this broker's consumers
UNREACHABLE_LINK_ID = 0  # pseudo link id for a durable subscription that no link reaches


class BestPath(NamedTuple):
    """The advertisement with the shortest path for one demand, and the link that it arrived on."""

    link_id: int
    advertisement: Advertisement


class ReturnDemandTable:
    """Return advertisements of all links. A message can only return over the link that it arrived on."""

    def __init__(self) -> None:
        self.advertisements: dict[Demand, dict[tuple[int, str], Advertisement]] = {}  # by link id and `return_to`
        self._demands: DestinationTree[Demand] = DestinationTree()

    def update_advertisement(self, link_id: int, advertisement: Advertisement) -> None:
        demand = advertisement.demand
        pattern = parse_destination(demand.destination)
        advertisements = self.advertisements.setdefault(demand, {})
        if advertisement.consumer_count:
            advertisements[link_id, advertisement.return_to] = advertisement
            self._demands.add(pattern, demand)
        else:
            advertisements.pop((link_id, advertisement.return_to), None)
            if not advertisements:
                del self.advertisements[demand]
                self._demands.remove(pattern, demand)

    def find_advertisements(self, link_id: int, queue: Destination) -> list[Advertisement]:
        return [
            advertisement
            for demand in self._demands.find_covering(queue)
            for (source_link_id, _), advertisement in self.advertisements[demand].items()
            if source_link_id == link_id
        ]


class OriginBroker:
    """The demand that originates at one remote broker."""

    def __init__(self) -> None:
        self.demand_count = 0
        self.topic_demands_by_link: dict[int, dict[Demand, None]] = {}  # by the id of its best link


class DemandTable:
    """Selects the best path for each demand, and registers remote topic subscribers in the catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._advertisements: dict[Demand, dict[int, Advertisement]] = {}
        self._subscribers: dict[Demand, tuple[int, RemoteSubscriber]] = {}
        self.best_paths: dict[Demand, BestPath] = {}
        self.link_names: dict[int, LinkName] = {}  # by id, for established links that can send
        # Remote durable subscriptions, reachable or not, and the last link that reached each.
        self.durable_demands: dict[Demand, LinkName] = {}
        self._durable_topics: DestinationTree[Demand] = DestinationTree()
        self.queue_demands: DestinationTree[Demand] = DestinationTree()
        self.return_table = ReturnDemandTable()
        self.origins: dict[str, OriginBroker] = {}
        self.listeners: list[Callable[[Demand], None]] = []

    def update_advertisement(self, link_id: int, advertisement: Advertisement) -> None:
        demand = advertisement.demand
        advertisements = self._advertisements.setdefault(demand, {})
        if advertisement.consumer_count:
            advertisements[link_id] = advertisement
        else:
            advertisements.pop(link_id, None)
        previous_path = self.best_paths.get(demand)
        if advertisements:
            best_link_id = min(
                advertisements,
                key=lambda candidate_link_id: (len(advertisements[candidate_link_id].path), candidate_link_id),
            )
            self.best_paths[demand] = BestPath(best_link_id, advertisements[best_link_id])
        else:
            del self._advertisements[demand]
            self.best_paths.pop(demand, None)
        if self.best_paths.get(demand) != previous_path:
            if link_id != LOCAL_LINK_ID:
                self._index_demand(demand, previous_path is not None)
            self._notify_listeners(demand)

    def get_durable_id_sets(self, broker: str) -> list[frozenset[int]]:
        return [advertisement.durable_ids for advertisement in self._advertisements.get(Demand(broker), {}).values()]

    def set_durable_demand(self, demand: Demand, source_link: LinkName | None) -> None:
        """Store `demand` with its `source_link`, or remove it if that is None."""
        if source_link is not None:
            self._add_durable_demand(demand, source_link)
        else:
            del self.durable_demands[demand]
            self._durable_topics.remove(parse_destination(demand.destination), demand)
        self._index_demand(demand, demand in self.best_paths)
        self._notify_listeners(demand)

    def _add_durable_demand(self, demand: Demand, source_link: LinkName) -> None:
        self.durable_demands[demand] = source_link
        self._durable_topics.add(parse_destination(demand.destination), demand)

    def has_durable_demand(self, broker: str, topic: Destination) -> bool:
        return any(demand.origin == broker for demand in self._durable_topics.find_covering(topic))

    def _notify_listeners(self, demand: Demand) -> None:
        for listener in self.listeners:
            listener(demand)

    def _index_demand(self, demand: Demand, had_path: bool) -> None:
        origin = self.origins.setdefault(demand.origin, OriginBroker())
        best_path = self.best_paths.get(demand)
        origin.demand_count += (best_path is not None) - had_path
        if demand.destination:
            pattern = parse_destination(demand.destination)
            if not pattern.is_queue:
                self._index_subscriber(demand, origin, best_path)
            elif best_path is None:
                self.queue_demands.remove(pattern, demand)
            else:
                self.queue_demands.add(pattern, demand)
        if not origin.demand_count and not origin.topic_demands_by_link:
            del self.origins[demand.origin]

    def _index_subscriber(self, demand: Demand, origin: OriginBroker, best_path: BestPath | None) -> None:
        link_id, subscriber = self._subscribers.pop(demand, (UNREACHABLE_LINK_ID, None))
        if subscriber is not None:
            del origin.topic_demands_by_link[link_id][demand]
            if not origin.topic_demands_by_link[link_id]:
                del origin.topic_demands_by_link[link_id]
        if best_path is not None and demand.durable_id:
            self._add_durable_demand(
                demand, self.link_names.get(best_path.link_id) or self.durable_demands.get(demand, ("", ""))
            )
        if best_path is not None or demand in self.durable_demands:
            if subscriber is None:
                scope = DestinationScope(demand.destination, demand.excluded)
                subscriber = RemoteSubscriber(
                    get_forwarding_queue(demand.origin), scope, parse_selector(demand.selector)
                )
                self._catalog.remote_subscribers.add(scope.pattern, subscriber)
                self._catalog.invalidate_routes(scope.pattern)
            link_id = UNREACHABLE_LINK_ID if best_path is None else best_path.link_id
            self._subscribers[demand] = (link_id, subscriber)
            origin.topic_demands_by_link.setdefault(link_id, {})[demand] = None
        elif subscriber is not None:
            self._catalog.remote_subscribers.remove(subscriber.scope.pattern, subscriber)
            self._catalog.invalidate_routes(subscriber.scope.pattern)
