"""An invalid frame closes the link with a logged reason, and does not affect the broker."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.network_helpers import build_batch, build_demand_update
from tests.support.simulated_network import SimulatedNetwork
from zbroker.model.destination import parse_destination
from zbroker.network import frames


def inject_frame(brokers, data):
    data = data if isinstance(data, bytes) else frames.encode(data)
    brokers.links["a=b"].endpoints[1].handler.on_data_received(len(data).to_bytes(4, "little") + data)
    brokers.run_until_idle()


def assert_link_forwards(brokers, caplog):
    consumer = brokers.create_subscriber("b", "/queue/check")
    brokers.send("a", "/queue/check", "fine")
    assert consumer.pop_bodies() == ["fine"]
    assert "a fault in the broker" not in caplog.text


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (b"\xc1", "frame that cannot be read"),
        (frames.BatchAck(7), "not in flight"),
        (frames.Resume(frames.Receipts(), "again"), "unexpected Resume frame"),
        (build_batch(batch_number=2), "batch 2 after batch 0"),
        (build_batch("zbroker.scheduled"), "cannot cross a link"),
        (build_batch("q,r"), "cannot cross a link"),
        (build_batch("topic://t"), "cannot cross a link"),
        (build_batch("topic://t.>", "b"), "cannot cross a link"),
        (build_batch("topic://ActiveMQ.Advisory.Connection", "b"), "cannot cross a link"),
        (build_batch("topic://t", "line\nbreak"), "invalid message"),
        (build_batch(priority=10), "invalid message"),
        (build_batch(raw_properties=b"a:b\n\nforged"), "STOMP headers are not lines"),
        (build_batch(raw_properties=b"a:b\ncontent-length:0\n"), "STOMP headers are not lines"),
        (build_batch(raw_properties=b"a:\xff\n"), "invalid message"),
        (msgspec.structs.replace(build_batch(), payload=build_batch().payload[:-1]), "truncated body"),
        (build_demand_update(path=("c", "a")), "path must lead from 'a'"),
        (build_demand_update(selector="a = "), "invalid advertisement"),
        (build_demand_update(destination="queue://a,b"), "not a single qualified name or pattern"),
    ],
)
def test_an_invalid_frame_closes_the_link(frame, reason, caplog):
    brokers = SimulatedNetwork("a=b")
    inject_frame(brokers, frame)
    assert reason in caplog.text
    assert brokers.get_queue_depths() == {}
    assert_link_forwards(brokers, caplog)


def test_an_oversized_frame_is_rejected_by_its_length_prefix(caplog):
    brokers = SimulatedNetwork("a=b")
    brokers.links["a=b"].endpoints[1].handler.on_data_received(b"\xff\xff\xff\x7f")
    assert "is over the" in caplog.text


def test_corrupted_frames_never_crash_the_broker(caplog):
    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(
        st.sampled_from([build_batch(reply_to=parse_destination("temp-queue://r")), build_demand_update()]), st.data()
    )
    def check_corrupted_frame(frame, data):
        corrupted = bytearray(frames.encode(frame))
        corrupted[data.draw(st.integers(0, len(corrupted) - 1))] = data.draw(st.integers(0, 255))
        brokers = SimulatedNetwork("a=b")
        brokers.create_subscriber("b", "/queue/q")
        inject_frame(brokers, bytes(corrupted))
        brokers.links["a=b"].partition()
        brokers.links["a=b"].restore()
        assert_link_forwards(brokers, caplog)

    check_corrupted_frame()
