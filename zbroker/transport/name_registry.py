"""Records which broker owns each vm:// name, so that one name never confirms messages into two journals.

A record persists through SIGKILL and a reboot. It is obsolete once its data directory has been deleted.
"""

import json
import logging
import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from zbroker.model.errors import ConfigurationError
from zbroker.transport import local_endpoint

_log = logging.getLogger("zbroker")
_RECORD_SUFFIX = ".owner"


class NameOwner(NamedTuple):
    """The stored record of the broker that owns a vm:// name."""

    is_embedded: bool
    data_directory: str
    mount_point: str  # of data_directory

    def is_obsolete(self) -> bool:
        try:
            Path(self.data_directory).stat()
        except FileNotFoundError:
            return os.path.ismount(self.mount_point)  # otherwise its file system may not be mounted yet
        except OSError:
            return False
        return False

    def uses_directory(self, data_directory: str) -> bool:
        return Path(data_directory).resolve() == Path(self.data_directory)


def find_owner(name: str) -> NameOwner | None:
    for path in _list_record_paths(name):
        owner = _read_record(path)
        if owner is not None and not owner.is_obsolete():
            return owner
    return None


def describe_release(name: str) -> str:
    """Return the remedy that frees `name`, for an error message."""
    return "delete " + " and ".join(str(path) for path in _list_record_paths(name) if path.exists())


def record_owner(name: str, data_directory: str, is_embedded: bool) -> None:
    """Write a copy under each root. A failure is only logged, since a broker must start on a full disk."""
    directory = Path(data_directory).resolve()
    mount_point = next((path for path in (directory, *directory.parents) if os.path.ismount(path)), Path("/"))
    owner = NameOwner(is_embedded, str(directory), str(mount_point))
    for root in (local_endpoint.RUNTIME_ROOT, local_endpoint.STATE_ROOT):
        try:
            path = _get_record_path(local_endpoint.ensure_user_directory(root), name)
            if _read_record(path) != owner:
                _remove_obsolete_records(path.parent)
                _write_record(path, owner)
        except (OSError, ConfigurationError) as error:
            _log.warning("cannot record the owner of vm://%s under %s: %s", name, root, error)


def reserve_served_name(name: str, data_directory: str) -> None:
    """Keep clients from starting an embedded broker named `name`. Raises ConfigurationError if one owns the name."""
    path = local_endpoint.get_local_socket_path(name)
    with local_endpoint.lock_exclusively(path.parent):
        if _is_listening(path):
            if local_endpoint.get_lease_path(path).exists():
                raise ConfigurationError(
                    f"an embedded broker is running as vm://{name}, and its clients would not reach this broker; "
                    "close its connections, or choose another --name"
                )
            return  # another `zbroker serve` process owns the name
        owner = find_owner(name)
        if owner is not None and owner.is_embedded and not owner.uses_directory(data_directory):
            raise ConfigurationError(
                f"vm://{name} belongs to an embedded broker whose journal is in {owner.data_directory}; "
                f"serve that journal with --data {owner.data_directory}, choose another --name, "
                f"or {describe_release(name)} to leave its messages there"
            )
        if owner is not None and not owner.uses_directory(data_directory):
            _log.warning("vm://%s now refers to this broker, not to the one in %s", name, owner.data_directory)
        if Path(data_directory).is_dir():  # otherwise the record would be obsolete at once
            record_owner(name, data_directory, is_embedded=False)


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except FileNotFoundError, ConnectionRefusedError:
            return False
        except BlockingIOError:
            pass  # its backlog is full
    return True


def _get_record_path(directory: Path, name: str) -> Path:
    return directory / f"{local_endpoint.encode_file_name(name)}{_RECORD_SUFFIX}"


def _list_record_paths(name: str) -> list[Path]:
    directories = map(local_endpoint.find_user_directory, (local_endpoint.RUNTIME_ROOT, local_endpoint.STATE_ROOT))
    return [_get_record_path(directory, name) for directory in directories if directory is not None]


def _read_record(path: Path) -> NameOwner | None:
    try:
        return NameOwner(**json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise ConfigurationError(f"{path} is not a valid owner record ({error}); delete it") from None


def _write_record(path: Path, owner: NameOwner) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete_on_close=False) as file:
        json.dump(owner._asdict(), file)
        file.flush()
        os.fchmod(file.fileno(), local_endpoint.RETAINED_FILE_MODE)
        os.fsync(file.fileno())
        Path(file.name).replace(path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_obsolete_records(directory: Path) -> None:
    for path in directory.glob(f"*{_RECORD_SUFFIX}"):
        with suppress(OSError, ConfigurationError):
            owner = _read_record(path)
            if owner is not None and owner.is_obsolete():
                path.unlink()
