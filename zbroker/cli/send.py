"""`zbroker send`: sends messages from arguments, a file or standard input."""

import json
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import click

from zbroker.cli.client_options import SecondsParamType, run_with_connection, uri_option

if TYPE_CHECKING:
    from zbroker import Connection, Producer

_MAX_LINE_CHARACTERS = 1 << 30  # the largest message size that a broker can accept


@click.command()
@click.argument("destination")
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@uri_option
@click.option("-f", "--file", type=click.File("rb"), help="Send this file as one bytes message; - is standard input.")
@click.option("--json", "is_json", is_flag=True, help="Each line is a message as `receive --json` writes it.")
@click.option(
    "-p",
    "--property",
    "pairs",
    multiple=True,
    metavar="NAME=TEXT",
    help="A message property; NAME:=JSON sets a number or boolean. Repeatable.",
)
@click.option("--persistent/--non-persistent", default=True, help="Persistent is the default.")
@click.option("--priority", type=click.IntRange(0, 9), default=4, show_default=True)
@click.option("--ttl", "time_to_live", type=SecondsParamType(), help="Expire after this many seconds.")
@click.option("--delay", type=SecondsParamType(), help="Deliver after this many seconds.")
@click.option("--group", help="The message group.")
@click.option("--correlation-id")
@click.option("--reply-to", metavar="DESTINATION")
@click.option("--atomic", is_flag=True, help="Send all messages in one transaction.")
def send(
    destination: str,
    texts: tuple[str, ...],
    uri: str,
    file: IO[bytes] | None,
    is_json: bool,
    pairs: tuple[str, ...],
    atomic: bool,
    **defaults: Any,
) -> None:
    """Send each TEXT, or else each line of standard input, to DESTINATION.

    The exit code is 0 once the broker has confirmed every message.
    """
    if file is not None and (texts or is_json):
        raise click.UsageError("--file sends a single message, and cannot be combined with TEXT or --json.")
    properties: dict[str, Any] = dict(map(_parse_property, pairs))

    reported_reasons = {""}

    def report_blocked(reason: str) -> None:
        if reason not in reported_reasons:
            reported_reasons.add(reason)
            click.echo(f"blocked by flow control: {reason}", err=True)

    def send_all(connection: Connection) -> None:
        transaction = connection.transaction() if atomic else None
        producer = connection.producer(
            destination, on_blocked=report_blocked, wait=False, transaction=transaction, **defaults
        )
        if file is not None:
            producer.send(file.read(), properties)
        else:
            _send_lines(producer, enumerate(texts, 1) if texts else _read_input_lines(), is_json, properties, atomic)
        if transaction is not None:
            transaction.commit()

    run_with_connection(uri, send_all)


def _parse_property(text: str) -> tuple[str, object]:
    """Parse `NAME=TEXT`, or `NAME:=JSON` for a number or a boolean."""
    name, separator, value = text.partition("=")
    if not separator or not name.removesuffix(":"):
        raise click.BadParameter(f"{text!r} is neither NAME=TEXT nor NAME:=JSON.", param_hint="--property")
    if not name.endswith(":"):
        return name, value
    try:
        return name.removesuffix(":"), json.loads(value)
    except ValueError, RecursionError:
        raise click.BadParameter(f"{value!r} is not JSON; use NAME=TEXT for text.", param_hint="--property") from None


def _read_input_lines() -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each non-empty line of standard input."""
    # surrogateescape defers invalid UTF-8, so that the error is reported for its line instead of a whole buffer.
    with open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as source:
        for line_number, line in enumerate(iter(lambda: source.readline(_MAX_LINE_CHARACTERS + 1), ""), 1):
            if line != "\n":
                yield line_number, line.removesuffix("\n")


def _send_lines(
    producer: Producer, lines: Iterator[tuple[int, str]], is_json: bool, properties: dict[str, Any], atomic: bool
) -> None:
    from zbroker import InvalidDestinationError, InvalidMessageError, MessageTooLargeError
    from zbroker.cli.json_lines import decode_message_line

    sent_count = 0
    for line_number, line in lines:
        try:
            line.encode()
            if not is_json:
                producer.send(line, properties)
            elif line.strip():
                body, line_properties, options = decode_message_line(line)
                producer.send(body, properties | line_properties, **options)
            else:
                continue
        except (ValueError, TypeError, InvalidDestinationError, InvalidMessageError, MessageTooLargeError) as error:
            producer.flush()
            is_valid_utf8 = not isinstance(error, UnicodeEncodeError)
            error_message = (
                str(error) if is_valid_utf8 else "not UTF-8; convert it with iconv, or send bytes with --file"
            )
            outcome = (
                "nothing was sent" if atomic or not sent_count else f"the {sent_count:,} message(s) before it were sent"
            )
            raise click.ClickException(f"line {line_number}: {error_message} ({outcome})") from None
        sent_count += 1
