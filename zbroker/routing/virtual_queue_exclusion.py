"""Removes from a virtual topic's route the queues that receive their copy from the sender separately."""

from collections.abc import Callable

from zbroker.model.destination import Destination
from zbroker.routing.catalog import Catalog
from zbroker.routing.router import Route


def exclude_virtual_queues(
    catalog: Catalog, route: Route, destination: Destination, is_excluded: Callable[[Destination], bool]
) -> Route:
    """Return `route` to `destination` without the virtual topic queues for which `is_excluded` is true."""
    entries = [] if destination.is_queue else catalog.find_virtual_queues(destination)
    excluded_entries = {entry for entry in entries if is_excluded(entry.destination)}
    if not excluded_entries:
        return route
    targets = [target for target in route.targets if target.entry not in excluded_entries]
    reduced_route = Route(route.version, targets, route.is_conditional)
    reduced_route.filtered_routes = route.filtered_routes
    reduced_route.missing_queues = route.missing_queues
    reduced_route.deleted_destination = route.deleted_destination
    reduced_route.publish_counters = route.publish_counters
    return reduced_route
