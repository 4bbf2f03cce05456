"""Validates the addresses and field dependencies of the replication settings. Raises SettingError."""

from zbroker.config.conversion import SettingError, attribute_errors_to
from zbroker.config.replication import format_address, parse_address, parse_replica_group
from zbroker.config.settings import Settings

_FIELD_DEPENDENCIES = [
    ("certificate_file", "ca_file"),
    ("ca_file", "certificate_file"),
    ("key_file", "certificate_file"),
    ("etcd_key_file", "etcd_certificate_file"),
    ("etcd_user", "etcd_password"),
    ("etcd_password", "etcd_user"),
]


def check_replication(settings: Settings) -> None:
    replication = settings.replication
    if not replication.uri:
        return
    with attribute_errors_to("replication", "uri"):
        group = parse_replica_group(replication.uri)
    if replication.bind:
        with attribute_errors_to("replication", "bind"):
            parse_address(replication.bind)
    if replication.advertise:
        with attribute_errors_to("replication", "advertise"):
            parse_address(format_address(replication.advertise, 1))
    if not (settings.persistent and settings.journal.sync):
        raise SettingError(("replication", "uri"), "needs `persistent` and `journal.sync`; leave both on")
    if settings.standby:
        raise SettingError(("standby",), "shares one data directory, and replicas each have their own; choose one")
    if replication.secret and replication.secret_file:
        raise SettingError(("replication", "secret"), "conflicts with secret_file; keep one")
    for field, required_field in _FIELD_DEPENDENCIES:
        if getattr(replication, field) and not getattr(replication, required_field):
            raise SettingError(("replication", field), f"needs {required_field} too")
    for field in ("etcd_ca_file", "etcd_certificate_file"):
        if getattr(replication, field) and not group.uses_tls:
            raise SettingError(("replication", field), "needs TLS to etcd; start the URI with etcds://")
