"""Settings, frames and client scenarios shared by the tests of simulated broker networks."""

import msgspec

from zbroker.config.security import Grant, SecuritySettings, UserAccount
from zbroker.ipc.demand import Advertisement, Demand
from zbroker.model.batch import pack_messages
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.network import frames

BODIES = [str(index) for index in range(10)]
APP_LOGIN = {"login": "app", "passcode": "app"}
LINK_CREDENTIALS = {"user": "link", "password": "link"}


def open_stalled_consumer(brokers, name, destination="/queue/q", **headers):
    """Return a consumer with a prefetch of 1 that does not acknowledge automatically."""
    return brokers.create_subscriber(name, destination, ack="client", **{"activemq.prefetchSize": "1"} | headers)


def move_backlog(brokers, name, destination="/queue/q", **headers):
    """Forward the backlog to broker `name` by opening a consumer there and disconnecting it."""
    open_stalled_consumer(brokers, name, destination, **headers).disconnect()
    brokers.run_until_idle()


def build_security_settings(*grants):
    """User `app` has all permissions, `link` may read advisories, and `grants` adds others."""
    users = tuple(UserAccount(name=name, password=name, groups=(name,)) for name in ("app", "link", "reader"))
    base_grants = (
        Grant(destination="queue://>,topic://>", read=("app",), write=("app",), admin=("app",)),
        Grant(destination="topic://ActiveMQ.Advisory.>", read=("link",)),
    )
    return {"security": SecuritySettings(users=users, rights=base_grants + grants)}


def reload_settings(simulator, **changes):
    simulator.settings = msgspec.structs.replace(simulator.settings, **changes)
    for worker in simulator.workers:
        worker.reload(msgspec.structs.replace(worker.settings, **changes))
        worker.auth_service.reload(worker.settings)


def build_batch(destination="q", target_broker="", batch_number=1, **envelope_fields):
    envelope = Envelope(parse_destination(destination), "p:1:1", MessageFormat.STOMP, BodyKind.TEXT, True)
    for name, value in envelope_fields.items():
        setattr(envelope, name, value)
    return frames.Batch(batch_number, 0, 0, True, target_broker, pack_messages([Message(envelope, 1, 0, 0, b"body")]))


def build_demand_update(path=("a",), **demand_fields):
    demand = Demand(**{"origin": "a", "destination": "queue://q"} | demand_fields)
    return frames.DemandUpdate([Advertisement(demand, path, 1)])
