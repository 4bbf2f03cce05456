"""The marker file that keeps logins required once a broker has had users.

It is written to the data directory and to the journal directory, which may be on separate volumes. Either copy counts.
"""

import logging
import os
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from zbroker.config.settings import Settings
from zbroker.config_loader.security_files import file_may_exist

LOGIN_MARKER_NAME: Final = "login-required"

_log: Final = logging.getLogger("zbroker")


def get_marker_paths(settings: Settings) -> list[Path]:
    journal_directory = settings.journal.directory or Path(settings.data_directory, "journal")
    return [Path(settings.data_directory, LOGIN_MARKER_NAME), Path(journal_directory, LOGIN_MARKER_NAME)]


def has_login_marker(settings: Settings) -> bool:
    return any(map(file_may_exist, get_marker_paths(settings)))


def write_login_marker(settings: Settings) -> None:
    """Durably create the marker in the data and journal directories, if they exist. Raises OSError."""
    for path in get_marker_paths(settings):
        if path.parent.is_dir() and not file_may_exist(path):
            # The file is empty, so that it needs no data block on a full disk.
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644))
            descriptor = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def is_login_missing(settings: Settings) -> bool:
    """Return whether the marker requires login but `settings`, with its user files loaded, does not."""
    return not settings.security.users and not settings.security.require_login and has_login_marker(settings)


def apply_login_marker(settings: Settings) -> Settings:
    """Write the marker if there are users, and return the settings that the broker must run with."""
    if is_login_missing(settings):
        _log.error(
            "the data directory %s has had users and now has none, so no client can log in; restore users.toml or the "
            "settings file, run `zbroker user add NAME`, or run `zbroker user disable-login` to admit this host's "
            "clients without a login; then send SIGHUP",
            settings.data_directory,
        )
        return replace(settings, security=replace(settings.security, require_login=True))
    if settings.security.users:
        try:
            write_login_marker(settings)
        except OSError as error:  # a broker must start on a full disk
            _log.error("cannot write %s: %s; the next start or reload retries", LOGIN_MARKER_NAME, error)
    return settings
