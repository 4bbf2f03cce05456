"""Builds the settings from a document's values, and finds every invalid value instead of only the first."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from zbroker.config.conversion import SettingError, SettingKey, build_section
from zbroker.config.settings import Settings
from zbroker.config_loader.checks import check_settings

MAX_ATTEMPTS = 100


def validate_settings(
    values: dict[str, Any], incomplete_keys: Iterable[SettingKey]
) -> tuple[Settings | None, list[SettingError]]:
    """Return the settings that remain without the invalid values (None if that fails), and an error for each value.

    Each invalid value is removed before the next attempt. An error about a table or list that has lost a value, or
    that is in `incomplete_keys`, is a consequence of an earlier error and is omitted.
    """
    values = deepcopy(values)
    errors: list[SettingError] = []
    damaged_keys = set(incomplete_keys)
    removed_keys: list[SettingKey] = []
    for _ in range(MAX_ATTEMPTS):
        try:
            settings = build_section(Settings, values)
            check_settings(settings)
        except SettingError as error:
            original_key = _restore_indexes(error.key, removed_keys)
            if original_key not in damaged_keys:
                errors.append(SettingError(original_key, str(error)))
            damaged_keys.update(original_key[:length] for length in range(len(original_key) + 1))
            # Without its destination, a policy would get the default one and conflict with another policy.
            removed_key = _remove_value(values, error.key[:-1] if error.key[-1:] == ("destination",) else error.key)
            if not removed_key:
                return None, errors
            removed_keys.append(removed_key)
        else:
            return settings, errors
    return None, [*errors, SettingError((), "may have more problems; correct these and check it again")]


def _remove_value(values: dict[str, Any], key: SettingKey) -> SettingKey:
    """Remove the value at the longest prefix of `key` that exists, and return that prefix."""
    containers: list[Any] = [values]
    for part in key:
        container = containers[-1]
        if not isinstance(container, dict | list) or part not in (
            container if isinstance(container, dict) else range(len(container))
        ):
            break
        containers.append(containers[-1][part])
    length = len(containers) - 1
    if length:
        del containers[-2][key[length - 1]]
    return key[:length]


def _restore_indexes(key: SettingKey, removed_keys: list[SettingKey]) -> SettingKey:
    """Return `key` as it was before the removals shifted list items."""
    for *list_key, removed_index in reversed(removed_keys):
        depth = len(list_key)
        if isinstance(removed_index, int) and len(key) > depth and list(key[:depth]) == list_key:
            index = key[depth]
            if isinstance(index, int) and index >= removed_index:
                key = (*list_key, index + 1, *key[depth + 1 :])
    return key
