"""Settings of a replica group, and parsers for its etcd URI and addresses."""

import re
from typing import Annotated, NamedTuple

from zbroker.config.section import SettingsSection, bound_setting, describe_setting
from zbroker.model.errors import ConfigurationError
from zbroker.model.uri import parse_uri, redact_passwords

_DEFAULT_ETCD_PORT = 2379
_GROUP_URI_PATTERN = re.compile(r"(etcds?)://([^/?@]+)/([A-Za-z0-9][A-Za-z0-9_.-]{0,127})")


class ReplicationSettings(SettingsSection, frozen=True):
    """The `[replication]` table: group membership, replica authentication and the etcd connection."""

    uri: Annotated[
        str,
        describe_setting(
            "Group to join: `etcd://HOST:PORT[,HOST:PORT]/GROUP`, or `etcds://` for TLS; empty disables it."
        ),
    ] = ""
    bind: Annotated[
        str,
        describe_setting(
            "`HOST[:PORT]` for replica connections; if empty, an ephemeral port on the first listener's interface."
        ),
    ] = ""
    advertise: Annotated[str, describe_setting("Host that other replicas connect to, if it differs from `bind`.")] = ""
    secret: Annotated[str, describe_setting("Shared secret that authenticates replicas.")] = ""
    secret_file: Annotated[str, describe_setting("File that contains the secret.")] = ""
    timeout_ms: Annotated[
        int,
        bound_setting(2000, 600_000, "Heartbeat timeout after which the group continues without a leader or follower."),
    ] = 3000
    certificate_file: Annotated[
        str, describe_setting("This broker's PEM certificate. Enables TLS between replicas.")
    ] = ""
    key_file: Annotated[str, describe_setting("Private key, if it is not in `certificate_file`.")] = ""
    ca_file: Annotated[str, describe_setting("CA that signed every replica's certificate.")] = ""
    etcd_user: Annotated[str, describe_setting("User name for etcd.")] = ""
    etcd_password: Annotated[str, describe_setting("Password of `etcd_user`.")] = ""
    etcd_ca_file: Annotated[str, describe_setting("CA that signed etcd's certificate; if empty, the public CAs.")] = ""
    etcd_certificate_file: Annotated[str, describe_setting("PEM client certificate for etcd.")] = ""
    etcd_key_file: Annotated[str, describe_setting("Private key, if it is not in `etcd_certificate_file`.")] = ""


class ReplicaGroupAddress(NamedTuple):
    """A parsed `etcd://` URI: the etcd endpoints and the name of the replica group."""

    endpoints: list[tuple[str, int]]
    name: str
    uses_tls: bool


def parse_replica_group(text: str) -> ReplicaGroupAddress:
    """Raises ConfigurationError."""
    match = _GROUP_URI_PATTERN.fullmatch(text.strip())
    if match is None:
        raise ConfigurationError(
            f"{redact_passwords(text)[:300]!r} must be like etcd://HOST:PORT[,HOST:PORT]/GROUP, with no login or "
            "options, and a group name of letters, digits, '.', '-' and '_'"
        )
    endpoints = [parse_address(part, _DEFAULT_ETCD_PORT) for part in match[2].split(",")]
    return ReplicaGroupAddress(endpoints, match[3], match[1] == "etcds")


def parse_address(text: str, default_port: int = 0) -> tuple[str, int]:
    """Raises ConfigurationError."""
    uri = parse_uri(f"tcp://{text.strip()}")
    if not uri.host or uri.path or uri.options or uri.user is not None:
        raise ConfigurationError(f"{redact_passwords(text)[:300]!r} must be HOST or HOST:PORT")
    return uri.host, default_port if uri.port is None else uri.port


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
