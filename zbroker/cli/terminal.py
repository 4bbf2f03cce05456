"""Table and JSON output. Broker responses can contain client-supplied text, so control characters are escaped."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from zbroker.admin.formatting import format_duration

type JsonObject = dict[str, Any]

_MAX_CELL_WIDTH = 200


def escape_control_chars(text: str) -> str:
    """Replace non-printable characters, including bidirectional overrides, with escape sequences."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in text
    )


def echo_json(value: object) -> None:
    click.echo(json.dumps(value))  # json.dumps escapes non-ASCII and control characters


def echo_lines(lines: Sequence[str]) -> None:
    click.echo("\n".join(lines))


class Column(NamedTuple):
    """One column of a text table."""

    title: str
    value: str | Callable[[JsonObject], object]  # a field name, or a function of the item


def create_age_formatter(field: str) -> Callable[[JsonObject], object]:
    return lambda item: format_duration(time.time() * 1000 - item[field]) if item[field] else None


def format_table(columns: Sequence[Column], items: Sequence[JsonObject]) -> list[str]:
    from rich.cells import cell_len

    padded_columns = []
    for title, source in columns:
        values = [item[source] if isinstance(source, str) else source(item) for item in items]
        cells = [title, *map(_format_cell, values)]
        width = max(map(cell_len, cells))
        is_numeric = any(isinstance(value, int | float) for value in values)
        paddings = [" " * (width - cell_len(cell)) for cell in cells]
        padded_columns.append(
            [padding + cell if is_numeric else cell + padding for cell, padding in zip(cells, paddings, strict=True)]
        )
    return ["  ".join(row).rstrip() for row in zip(*padded_columns, strict=True)]


def _format_cell(value: object) -> str:
    if value is None or value == "":
        return "-"
    if isinstance(value, int | float):
        return f"{value:,.1f}" if 0 < value < 10 and isinstance(value, float) else f"{value:,.0f}"
    text = str(value)
    return escape_control_chars(text[:_MAX_CELL_WIDTH]) + ("..." if len(text) > _MAX_CELL_WIDTH else "")
