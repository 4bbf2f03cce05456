"""Tracks the brokers that are directly linked to this one, over all workers."""

from typing import NamedTuple

from zbroker.ipc.demand import Advertisement, Demand
from zbroker.model.destination import Destination
from zbroker.network.frames import BrokerIdentity
from zbroker.network.link_rules import LinkRules


class Neighbor(NamedTuple):
    """The remote broker of one established link. The directions are from the local broker's side."""

    name: str
    run_id: str
    rules: LinkRules
    can_send: bool
    can_receive: bool


class NeighborTable:
    """The established links of the whole broker. Every worker has a replica, updated by broadcasts."""

    def __init__(self) -> None:
        self._neighbors: dict[int, Neighbor] = {}  # by link id

    def add_link(self, link_id: int, neighbor: Neighbor) -> None:
        self._neighbors[link_id] = neighbor

    def remove_link(self, link_id: int) -> None:
        del self._neighbors[link_id]

    def has_name_conflict(self, remote_identity: BrokerIdentity) -> bool:
        """Whether a broker with the same name and a different run id is linked."""
        return any(
            neighbor.name == remote_identity.name and neighbor.run_id != remote_identity.run_id
            for neighbor in self._neighbors.values()
        )

    def has_inbound_link(self, broker: str, destination: Destination) -> bool:
        """Whether any link from `broker` carries `destination`."""
        return any(
            neighbor.name == broker and neighbor.can_receive and neighbor.rules.allows_destination(destination)
            for neighbor in self._neighbors.values()
        )

    def has_direct_link(self, demand: Demand) -> bool:
        """Whether a link to the origin of `demand` carries it without narrowing it."""
        advertisement = Advertisement(demand, (demand.origin,), 1)
        return any(
            neighbor.name == demand.origin
            and neighbor.can_send
            and neighbor.rules.filter_advertisement(advertisement) == [advertisement]
            for neighbor in self._neighbors.values()
        )
