"""Tests the mutual authentication of replicas."""

import pytest

from zbroker.replication.handshake import NONCE_BYTES, ReplicaHandshake, ReplicaHandshakeError


def run_handshake(initiator, responder):
    mac = initiator.receive(responder.hello_frame)
    assert responder.receive(initiator.hello_frame) is None
    initiator.receive(responder.receive(mac))
    return mac


def create_handshake_pair(secret=b"secret", group="group", nonce=b"b"):
    return ReplicaHandshake("group", b"secret", b"a" * NONCE_BYTES, True), ReplicaHandshake(
        group, secret, nonce * NONCE_BYTES, False
    )


@pytest.mark.parametrize("difference", [{"secret": b"other"}, {"group": "other"}])
def test_handshake_requires_the_same_secret_and_group(difference):
    with pytest.raises(ReplicaHandshakeError):
        run_handshake(*create_handshake_pair(**difference))


def test_handshake_rejects_a_replayed_or_reflected_mac():
    initiator, responder = create_handshake_pair()
    mac = run_handshake(initiator, responder)
    assert initiator.is_complete and responder.is_complete
    replay_target = create_handshake_pair(nonce=b"c")[1]
    replay_target.receive(initiator.hello_frame)
    reflection_target = create_handshake_pair()[0]
    reflection_target.receive(responder.hello_frame)
    for handshake in (replay_target, reflection_target):
        with pytest.raises(ReplicaHandshakeError):
            handshake.receive(mac)
