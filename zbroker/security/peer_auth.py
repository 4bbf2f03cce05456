"""Mutual HMAC challenge-response authentication with a discovered broker, before the messaging protocol starts.

    client:  0xF5, client nonce
    server:  0xF5, server nonce, broker identity, server HMAC
    client:  client HMAC

Each HMAC covers the sender's role, the transcript and both socket addresses. A relayed handshake therefore fails,
because the two sides see different addresses. A side without the shared secret sends zeros as its HMAC.
"""

import hmac
import os
from typing import Any, Final, NamedTuple

PEER_AUTH_BYTE: Final = 0xF5
PEER_AUTH_TIMEOUT_S: Final = 5.0
_PREFIX: Final = bytes([PEER_AUTH_BYTE])
_NONCE_BYTES: Final = 32
_IDENTITY_BYTES: Final = 16
_EMPTY_HMAC: Final = bytes(32)
_CHALLENGE_BYTES: Final = 1 + _NONCE_BYTES
RESPONSE_BYTES: Final = 1 + _NONCE_BYTES + _IDENTITY_BYTES + len(_EMPTY_HMAC)


class PeerAuthConfig(NamedTuple):
    """The shared secret, which may be empty, and whether peers without it are accepted."""

    secret: str
    allows_anonymous_peers: bool

    @property
    def is_local_only(self) -> bool:
        return not (self.secret or self.allows_anonymous_peers)


class PeerAuthClient:
    """The connecting side of the handshake: send `challenge`, then pass the reply to `verify_response`."""

    def __init__(self, config: PeerAuthConfig, local_address: Any, server_address: Any) -> None:
        self.challenge = _PREFIX + os.urandom(_NONCE_BYTES)
        self.identity = b""  # identical on all listeners of one running broker
        self._config = config
        self._endpoints = (local_address, server_address)

    def verify_response(self, response: bytes) -> bytes:
        """Return the client HMAC to send. Raises PermissionError if the broker fails authentication."""
        if len(response) != RESPONSE_BYTES or response[0] != PEER_AUTH_BYTE:
            raise PermissionError(
                f"invalid discovery handshake: expected {RESPONSE_BYTES} bytes starting with 0xF5, "
                f"received {len(response)} starting with 0x{response[:1].hex().upper() or '--'}"
            )
        transcript, peer_hmac = self.challenge + response[: -len(_EMPTY_HMAC)], response[-len(_EMPTY_HMAC) :]
        self.identity = transcript[-_IDENTITY_BYTES:]
        secret = self._config.secret
        if secret and hmac.compare_digest(peer_hmac, _compute_hmac(secret, b"broker", transcript, self._endpoints)):
            return _compute_hmac(secret, b"caller", transcript, self._endpoints)
        if secret and not self._config.allows_anonymous_peers:
            raise PermissionError(
                "the broker has no secret; set its network.secret"
                if peer_hmac == _EMPTY_HMAC
                else "the broker's HMAC is invalid; both sides need the same secret, and no proxy or NAT between them"
            )
        return _EMPTY_HMAC


class PeerAuthServer:
    """The accepting side of the handshake. `is_trusted` is valid once `is_complete` is set."""

    def __init__(self, config: PeerAuthConfig, broker_id: str, client_address: Any, local_address: Any) -> None:
        self.is_complete = False
        self.is_trusted = False
        self._config = config
        self._identity = hmac.digest(b"identity", broker_id.encode(), "sha256")[:_IDENTITY_BYTES]
        self._endpoints = (client_address, local_address)
        self._input = b""
        self._transcript = b""

    def receive_data(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the response to send, and any bytes that follow the completed handshake."""
        self._input += data
        secret, response = self._config.secret, b""
        if not self._transcript and len(self._input) >= _CHALLENGE_BYTES:
            response = _PREFIX + os.urandom(_NONCE_BYTES) + self._identity
            self._transcript, self._input = self._input[:_CHALLENGE_BYTES] + response, self._input[_CHALLENGE_BYTES:]
            response += _compute_hmac(secret, b"broker", self._transcript, self._endpoints) if secret else _EMPTY_HMAC
        if not self._transcript or len(self._input) < len(_EMPTY_HMAC):
            return response, b""
        peer_hmac, remaining = self._input[: len(_EMPTY_HMAC)], self._input[len(_EMPTY_HMAC) :]
        is_verified = bool(secret) and hmac.compare_digest(
            peer_hmac, _compute_hmac(secret, b"caller", self._transcript, self._endpoints)
        )
        self.is_complete = True
        self.is_trusted = is_verified or self._config.allows_anonymous_peers
        return response, remaining


def _compute_hmac(secret: str, role: bytes, transcript: bytes, endpoints: tuple[Any, Any]) -> bytes:
    addresses = " ".join(f"{endpoint[0]} {endpoint[1]}" for endpoint in endpoints).encode()
    return hmac.digest(secret.encode(errors="surrogatepass"), b"zbroker " + role + transcript + addresses, "sha256")
