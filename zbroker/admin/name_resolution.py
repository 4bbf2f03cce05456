"""Resolves the destination and subscription names of the API to a worker index and a queue id."""

from typing import NamedTuple
from urllib.parse import unquote

from zbroker.admin.errors import NotFoundError
from zbroker.admin.visibility import UNRESTRICTED, VisibilityFilter
from zbroker.admin.worker_client import WorkerClient
from zbroker.config.dead_letter_names import find_dead_letter_sources
from zbroker.config.policies import collect_dead_letter_settings
from zbroker.config.settings import Settings
from zbroker.management.requests import LocateQueue, QueueLocation, SubscriberInfo
from zbroker.model.destination import Destination, parse_destination
from zbroker.model.errors import InvalidDestinationError
from zbroker.model.numbers import parse_integer
from zbroker.routing.catalog import SCHEDULER_QUEUE, build_durable_key

SUBSCRIPTION_SCHEME = "subscription://"


class ResolvedDestination(NamedTuple):
    """An existing queue, topic or subscription, and the worker that owns it."""

    name: str
    catalog_key: str  # empty for a non-durable subscription
    worker_index: int
    queue_id: int  # 0 for a topic
    destination: Destination  # for a subscription, its topics


def format_subscription_name(queue_id: int, subscriber: SubscriberInfo) -> str:
    if not subscriber.subscription:
        return f"{SUBSCRIPTION_SCHEME}{queue_id}"
    return (
        f"{SUBSCRIPTION_SCHEME}{subscriber.client_id.replace('%', '%25').replace('/', '%2F')}/{subscriber.subscription}"
    )


def canonicalize_name(name: str) -> str:
    return name if name.startswith(SUBSCRIPTION_SCHEME) else parse_destination(name).qualified_name


async def try_resolve_destination(
    worker_client: WorkerClient, name: str, visibility: VisibilityFilter = UNRESTRICTED
) -> ResolvedDestination | None:
    """Raises AccessDeniedError for an unreadable destination. An unreadable subscription is reported as absent."""
    name = canonicalize_name(name)
    client_id, separator, subscription = name.removeprefix(SUBSCRIPTION_SCHEME).partition("/")
    if not name.startswith(SUBSCRIPTION_SCHEME):
        visibility.check_readable(parse_destination(name))
        request = LocateQueue(name)
    elif separator:
        request = LocateQueue(build_durable_key(unquote(client_id), subscription))
    else:
        request = LocateQueue("", parse_integer(client_id, 0, 1 << 62) or 0)
    for location in await worker_client.request_all(request, QueueLocation | None):
        if location is not None and visibility.can_read(location.destination):
            return ResolvedDestination(
                name,
                request.catalog_key,
                location.worker_index,
                location.queue_id,
                parse_destination(location.destination),
            )
    return None


async def resolve_destination(
    worker_client: WorkerClient, name: str, visibility: VisibilityFilter = UNRESTRICTED
) -> ResolvedDestination:
    if canonicalize_name(name) == SCHEDULER_QUEUE.qualified_name:
        raise InvalidDestinationError(f"{SCHEDULER_QUEUE} stores the scheduled messages; list or cancel them as jobs")
    resolved = await try_resolve_destination(worker_client, name, visibility)
    if resolved is None:
        raise await build_not_found_error(worker_client, name, visibility)
    return resolved


async def build_not_found_error(
    worker_client: WorkerClient, name: str, visibility: VisibilityFilter = UNRESTRICTED
) -> NotFoundError:
    name = canonicalize_name(name)
    scheme, _, physical_name = name.partition("://")
    alternative_name = {"queue": f"topic://{physical_name}", "topic": f"queue://{physical_name}"}.get(scheme)
    hint = (
        f", but {alternative_name} does"
        if alternative_name
        and visibility.can_read(alternative_name)
        and await try_resolve_destination(worker_client, alternative_name)
        else ""
    )
    return NotFoundError(f"{name} does not exist{hint}")


async def resolve_queue(
    worker_client: WorkerClient, name: str, visibility: VisibilityFilter = UNRESTRICTED
) -> ResolvedDestination:
    """Resolve a queue or a subscription. Raises InvalidDestinationError for a topic, which stores no messages."""
    resolved = await resolve_destination(worker_client, name, visibility)
    if not resolved.queue_id:
        raise InvalidDestinationError(f"{resolved.name} stores no messages itself; name one of its subscriptions")
    return resolved


class DeadLetterQueueMatcher:
    """Tests with `in` whether a qualified name is a dead-letter queue of any policy."""

    def __init__(self, settings: Settings) -> None:
        rules = collect_dead_letter_settings(settings)
        self._shared_names = {parse_destination(rule.queue).qualified_name for rule in rules}
        self._individual_rules = [rule for rule in rules if rule.strategy == "individual"]

    def __contains__(self, name: str) -> bool:
        scheme, _, queue_name = name.partition("://")
        return name in self._shared_names or (
            scheme == "queue"
            and any(
                source.name != queue_name  # without a prefix and a suffix, every queue would match
                for rule in self._individual_rules
                for source in find_dead_letter_sources(queue_name, rule)
            )
        )
