"""Consumer demand that brokers exchange, and the forwarding specs that queues derive from it."""

import msgspec

MAX_HEADER_OVERHEAD_BYTES = 1 << 20  # the size allowed for a message on a link beyond the maximum body size


class Demand(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The consumers of one broker that share a destination and a selector. It is sent on links and journaled."""

    origin: str
    destination: str = ""  # a name or pattern; empty only announces the origin broker
    selector: str = ""
    durable_id: int = 0  # nonzero for a durable subscription or the queue of a virtual topic
    is_static: bool = False  # created by a connector's settings, not by a consumer
    excluded: tuple[str, ...] = ()  # the patterns that the links on its path exclude
    narrowed_from: int = 0  # distinguishes demands that a link's rules have narrowed to the same pattern


class Advertisement(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A path-vector route to a demand."""

    demand: Demand
    path: tuple[str, ...]  # the brokers on the route, the origin last
    consumer_count: int  # 0 withdraws it
    durable_ids: frozenset[int] = frozenset()  # with an empty destination: the ids of all the origin's durable demands
    # Set in a return advertisement, which matches only messages that retrace their broker path as far as this broker.
    return_to: str = ""


class RemoteSelector(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The selector of a remote demand, and the broker path to it."""

    selector: str
    path: tuple[str, ...]
    is_static: bool
    return_to: str = ""  # as in `Advertisement`


class TopicRule(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Whether to forward the topics that match `pattern` and none of `excluded`."""

    pattern: str
    excluded: tuple[str, ...]
    should_forward: bool


class ForwardingSpec(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Selects a queue's messages for a link: by `remote_selectors`, or else by the first matching topic rule."""

    broker: str
    remote_selectors: tuple[RemoteSelector, ...] = ()
    rules: tuple[TopicRule, ...] = ()
    forwards_by_default: bool = False
    message_ttl: int = 1
    priority: int = 0
    weight: int = 1
    is_stopped: bool = False
    max_body_bytes: int = 1 << 62  # the remote broker's limit
