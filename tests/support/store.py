"""Drives a `Store` synchronously, in the role of a worker."""

from zbroker.config.settings import JournalSettings, Settings, UsageSettings
from zbroker.model.batch import pack_messages, unpack_messages
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.store.requests import LoadRecoveredRequest, LoadRequest, MessageSection, SpaceStatus, WriteRequest
from zbroker.store.store import Store

ENVELOPES = [
    Envelope(parse_destination("queue://orders"), f"connection:1:{number}", MessageFormat.NATIVE, BodyKind.BYTES, True)
    for number in range(3)
]


def build_store_settings(data_directory="data", usage=None, persistent=True, **journal):
    usage = UsageSettings(**{"disk_alarm_free_bytes": 0, **(usage or {})})
    return Settings(
        data_directory=str(data_directory),
        workers=1,
        persistent=persistent,
        usage=usage,
        journal=JournalSettings(**journal),
    )


def build_section(queue_ids, bodies, priority=4, has_expiry=False):
    messages = [Message(ENVELOPES[len(body) % len(ENVELOPES)], 1, 2, 0, body) for body in bodies]
    return MessageSection(list(queue_ids), priority, has_expiry, len(messages), pack_messages(messages))


def unpack_bodies_by_id(payload):
    return {message.store_id: message.body for message in unpack_messages(payload)}


class StoreDriver:
    """Opens a store with one worker, and submits requests to it."""

    def __init__(self, disk, settings=None):
        self.disk = disk
        self.store = Store(disk, settings or build_store_settings(), 1)
        self.space_status = SpaceStatus("", "")
        [self.recovered] = self.submit_requests()
        self.queues = {queue.queue_id: queue for queue in self.recovered.queues}

    def submit_requests(self, *requests):
        """Return the responses, except `SpaceStatus`, whose reasons are stored in `self.space_status`."""
        self.store.submit(0, list(requests))
        responses = [response for _worker_index, responses in self.store.flush() for response in responses]
        for response in responses:
            if isinstance(response, SpaceStatus):
                self.space_status = SpaceStatus(response.store_full_reason, response.temp_full_reason)
        return [response for response in responses if not isinstance(response, SpaceStatus)]

    def write(self, **fields):
        [written] = self.submit_requests(WriteRequest(request_id=1, **fields))
        return written.first_store_id

    def create_queues(self, *queue_ids):
        self.write(created_queues=dict.fromkeys(queue_ids, b"\xa5queue"))
        return self

    def send(self, queue_ids, bodies, **options):
        first_id = self.write(sections=[build_section(queue_ids, bodies, **options)])
        return list(range(first_id, first_id + len(bodies)))

    def load(self, store_ids):
        [loaded] = self.submit_requests(LoadRequest(1, list(store_ids), 0))
        return unpack_bodies_by_id(loaded.stored_payload)

    def load_recovered(self, queue_id, priority=None, max_count=1000, max_bytes=1 << 20):
        [loaded] = self.submit_requests(LoadRecoveredRequest(1, queue_id, priority, max_count, max_bytes))
        return unpack_bodies_by_id(loaded.stored_payload)

    def load_backlog(self, queue_id):
        bodies = {}
        while page := self.load_recovered(queue_id):
            assert min(page) > max(bodies, default=0)
            bodies |= page
        return bodies

    def run_until_idle(self):
        for _slice in range(100_000):
            if not self.store.run_maintenance():
                self.submit_requests()
                return
        raise AssertionError("background work did not finish within 100,000 steps")
