"""Shared options, exit codes and connection handling of the commands that connect to a broker."""

import logging
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from zbroker import Connection

EXIT_UNREACHABLE = 3
EXIT_NOTHING_RECEIVED = 4


class UnreachableError(click.ClickException):
    """The command could not reach the broker."""

    exit_code = EXIT_UNREACHABLE


class SecondsParamType(click.FloatRange):
    """A command-line duration in seconds, which rejects negative values and NaN."""

    name = "seconds"

    def __init__(self) -> None:
        super().__init__(0, 1e9)

    def convert(self, value: float, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds: float = super().convert(value, param, ctx)
        if math.isnan(seconds):
            self.fail("NaN is not a valid number of seconds.", param, ctx)
        return seconds


def redact_process_title(_context: click.Context, _option: click.Parameter, uri: str) -> str:
    """Remove the password in `uri` from the process title, which every user of the host can read."""
    from zbroker.model.uri import redact_passwords

    if redact_passwords(uri) != uri and any(uri in argument for argument in sys.argv):
        from setproctitle import setproctitle

        setproctitle(" ".join(["zbroker", *map(redact_passwords, sys.argv[1:])]))
    return uri


def uri_option[F: Callable[..., object]](command: F) -> F:
    return click.option(
        "-u", "--uri", envvar="ZBROKER_URI", default="tcp://127.0.0.1:61616", show_default=True, show_envvar=True,
        help="The broker's URI, with any options and credentials.", callback=redact_process_title,
    )(command)  # fmt: skip


def run_with_connection[T](uri: str, action: Callable[[Connection], T], client_id: str | None = None) -> T:
    import zbroker

    logging.basicConfig(format="%(message)s")
    try:
        with zbroker.connect(uri, client_id=client_id) as connection:
            return action(connection)
    except zbroker.ConnectionFailedError as error:
        raise UnreachableError(str(error)) from None
