"""Reads configuration and key files, with a size limit and errors that name the path."""

from pathlib import Path

from zbroker.model.errors import ConfigurationError

MAX_FILE_BYTES = 4 << 20


def read_config_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigurationError(f"{path}: cannot be read: {error.strerror}") from None
    except ValueError:
        raise ConfigurationError(f"{str(path)!r}: a file name cannot contain a NUL character") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigurationError(f"{path}: is over the limit of {MAX_FILE_BYTES:,} bytes for a configuration file")
    return content


def read_config_text(path: Path) -> str:
    try:
        return read_config_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigurationError(f"{path}:{line_number}: is not UTF-8; save the file in that encoding") from None
