"""Control requests and their permissions, on seeded brokers of one to four workers."""

from xml.etree import ElementTree

import pytest

from tests.simulation.security.test_authorization import PARTIAL_GRANTS, USERS, connect_stomp, get_error_codes
from tests.support.simulator import Simulator
from tests.support.stomp_memory_client import encode_stomp_frame
from zbroker.config.security import Grant, SecuritySettings, UserAccount
from zbroker.config.settings import Settings, UsageSettings

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

SCHEDULER = "/topic/ActiveMQ.Scheduler.Management"
REPLIES = "/queue/public.replies"
CONTROL_GRANT = Grant("queue://ActiveMQ.Statistics.>,topic://ActiveMQ.Scheduler.Management", write=("users",))


@pytest.fixture(params=range(6))
def simulator(request):
    users = (*USERS, UserAccount("admin", password="secret", groups=("admins",)))
    return Simulator(
        request.param,
        Settings(
            data_directory="/data",
            usage=UsageSettings(disk_alarm_free_bytes=0),
            security=SecuritySettings(users=users, rights=(*PARTIAL_GRANTS, CONTROL_GRANT)),
            statistics_destinations=True,
            move_connections=False,
        ),
    )


def collect_replies(simulator, user, destination, **headers):
    client = connect_stomp(simulator, user)
    client.send_command("SUBSCRIBE", id="1", destination=REPLIES)
    client.send_command("SEND", destination=destination, reply_to=REPLIES, **headers)
    replies = client.pop_frames("MESSAGE")
    client.disconnect()
    return replies


def browse_job_ids(simulator, user):
    replies = collect_replies(simulator, user, SCHEDULER, AMQ_SCHEDULER_ACTION="BROWSE")
    return {body: headers["scheduledJobId"].replace(r"\c", ":") for headers, body in replies}


def test_user_browses_and_removes_only_jobs_of_permitted_targets(simulator):
    admin, ann = connect_stomp(simulator, "admin"), connect_stomp(simulator, "ann")
    for name in ("public.reminders", "private"):
        admin.send_command("SEND", name, destination=f"/queue/{name}", AMQ_SCHEDULED_DELAY=3_600_000)
    assert list(browse_job_ids(simulator, "ann")) == ["public.reminders"]
    private_job_id = browse_job_ids(simulator, "admin")["private"]
    ann.send_command("SEND", destination=SCHEDULER, AMQ_SCHEDULER_ACTION="REMOVE", scheduledJobId=private_job_id)
    assert get_error_codes(ann) == ["access-denied"]
    ann.send_command("SEND", destination=SCHEDULER, AMQ_SCHEDULER_ACTION="REMOVEALL", receipt="1")
    assert ann.pop_frames("RECEIPT")
    assert list(browse_job_ids(simulator, "admin")) == ["private"]


def test_removal_sees_pipelined_send(simulator):
    connect_stomp(simulator, "admin").send_bytes(
        encode_stomp_frame("SEND", destination="/queue/private", AMQ_SCHEDULED_DELAY=3_600_000),
        encode_stomp_frame("SEND", destination=SCHEDULER, AMQ_SCHEDULER_ACTION="REMOVEALL"),
    )
    simulator.run_for(1000)
    assert browse_job_ids(simulator, "admin") == {}


def test_statistics_sum_all_workers_and_omit_unreadable_destinations(simulator):
    admin = connect_stomp(simulator, "admin")
    for name in ("public.orders", "public.orders", "private.orders"):
        admin.send_command("SEND", destination=f"/queue/{name}", persistent="true")
    admin.send_command("SUBSCRIBE", id="1", destination="/queue/public.orders", ack="client")
    [(_, body)] = collect_replies(simulator, "ann", "/queue/ActiveMQ.Statistics.Destination.*.orders")
    entries = {key.text: value.text for key, value in ElementTree.fromstring(body)}
    expected = {"destinationName": "queue://public.orders", "size": "2", "inflightCount": "2", "dequeueCount": "0"}
    assert entries.items() >= expected.items()


@pytest.mark.parametrize(("user", "reply_to"), [("ann", "/queue/private"), ("monitor", REPLIES)])
def test_request_needs_write_permission_on_control_and_reply_destinations(simulator, user, reply_to):
    client = connect_stomp(simulator, user)
    client.send_command("SEND", destination="/queue/ActiveMQ.Statistics.Broker", reply_to=reply_to)
    assert get_error_codes(client) == ["access-denied"]
