"""Mutual HMAC challenge-response authentication of replicas, using the group's shared secret."""

import hmac
from typing import Final

PROTOCOL_HEADER: Final = b"zbroker replica 1\n"
NONCE_BYTES: Final = 32


class ReplicaHandshakeError(Exception):
    """The peer failed authentication, or does not use the replication protocol."""


class ReplicaHandshake:
    """One side of the handshake. Both sides send a nonce, and then a MAC of the two nonces.

    The initiator sends its MAC first, so an unauthenticated client obtains nothing for an offline guessing attack.
    """

    def __init__(self, group_name: str, secret: bytes, nonce: bytes, is_initiator: bool) -> None:
        self._key = hmac.digest(secret, group_name.encode(), "sha256")
        self._is_initiator = is_initiator
        self.hello_frame = PROTOCOL_HEADER + nonce
        self._transcript = b""
        self.is_complete = False

    def receive(self, frame: bytes) -> bytes | None:
        """Process `frame`, and return the response frame, if any. Raises ReplicaHandshakeError."""
        if not self._transcript:
            if not frame.startswith(PROTOCOL_HEADER) or len(frame) != len(PROTOCOL_HEADER) + NONCE_BYTES:
                raise ReplicaHandshakeError("the peer does not use this version of the replication protocol")
            self._transcript = self.hello_frame + frame if self._is_initiator else frame + self.hello_frame
            return self._compute_mac(is_from_initiator=True) if self._is_initiator else None
        if not hmac.compare_digest(frame, self._compute_mac(is_from_initiator=not self._is_initiator)):
            raise ReplicaHandshakeError("the peer has a different replication.secret or group name")
        self.is_complete = True
        return None if self._is_initiator else self._compute_mac(is_from_initiator=False)

    def _compute_mac(self, is_from_initiator: bool) -> bytes:
        return hmac.digest(self._key, bytes([is_from_initiator]) + self._transcript, "sha256")
