"""Merges reloaded settings into the current ones, and serializes settings for child processes."""

import json
from collections.abc import Iterator

import msgspec

from zbroker.config.settings import Settings

RELOADABLE_SETTINGS = ("security", "policies")


def merge_reloaded_settings(current_settings: Settings, new_settings: Settings) -> tuple[Settings, list[str]]:
    """Return the settings to apply, and the names of the changed settings that require a restart."""
    merged = msgspec.structs.replace(
        current_settings, **{name: getattr(new_settings, name) for name in RELOADABLE_SETTINGS}
    )
    return merged, list(_diff_settings(merged, new_settings))


def _diff_settings(left: msgspec.Struct, right: msgspec.Struct) -> Iterator[str]:
    for name in left.__struct_fields__:
        left_value, right_value = getattr(left, name), getattr(right, name)
        if isinstance(left_value, msgspec.Struct) and isinstance(right_value, msgspec.Struct):
            yield from (f"{name}.{nested_name}" for nested_name in _diff_settings(left_value, right_value))
        elif left_value != right_value:
            yield name


def encode_settings(settings: Settings) -> str:
    # A path from the command line may contain surrogate escapes, which `json` encodes and msgspec rejects.
    return json.dumps(msgspec.to_builtins(settings))


def decode_settings(text: str) -> Settings:
    return msgspec.convert(json.loads(text), Settings)
