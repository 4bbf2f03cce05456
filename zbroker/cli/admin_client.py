"""The HTTP API client of the administration commands, with their shared options and shell completion."""

import json
import re
from base64 import b64encode
from collections.abc import Callable
from contextlib import closing
from functools import wraps
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlencode

import click

from zbroker.cli.client_options import UnreachableError, redact_process_title
from zbroker.cli.terminal import JsonObject, escape_control_chars
from zbroker.model.errors import BrokerError, ConfigurationError
from zbroker.model.uri import parse_uri

_DEFAULT_PORT = 8161
_REQUEST_TIMEOUT_S = 60.0
_COMPLETION_TIMEOUT_S = 2.0
# Names with other characters are not offered for completion, because the shell could interpret them.
_SHELL_SAFE_NAME = re.compile(r"[\w.@+=/:-]+", re.ASCII)


class NoWorkersError(click.ClickException):
    """The broker responded with HTTP 503, because it has no running workers."""

    exit_code = 5


class AdminClient:
    """A blocking client for a broker's HTTP API. It raises ClickException for a failed request."""

    def __init__(self, url: str, timeout_s: float = _REQUEST_TIMEOUT_S) -> None:
        self._uri = uri = parse_uri(url)
        self._timeout_s = timeout_s
        if uri.scheme not in ("http", "https") or not uri.host:
            raise ConfigurationError(f"{uri}: give the broker's HTTP listener, as in http://127.0.0.1:{_DEFAULT_PORT}")
        self._ssl_context = None
        if uri.scheme == "https":
            from zbroker.client.transports import create_ssl_context
            from zbroker.client.uri_options import UriOptions

            options = UriOptions(uri)
            self._ssl_context = create_ssl_context(options)
            options.reject_unknown()
        else:
            uri.check_options(())
        self._headers = {"Content-Type": "application/json"}
        if uri.user is not None:
            self._headers["Authorization"] = f"Basic {b64encode(f'{uri.user}:{uri.password or ""}'.encode()).decode()}"

    def get(self, path: str, **parameters: object) -> JsonObject:
        query = urlencode({name: value for name, value in parameters.items() if value is not None}, errors="replace")
        return self._send_request("GET", f"{path}?{query}", None, self._timeout_s)

    def post(self, path: str, **fields: object) -> JsonObject:
        """Send a POST request. There is no response timeout, because a bulk operation can be slow."""
        body = json.dumps({name: value for name, value in fields.items() if value is not None})
        return self._send_request("POST", path, body, None)

    def _create_connection(self) -> HTTPConnection:
        host, port = self._uri.host, self._uri.port or _DEFAULT_PORT
        if self._ssl_context is None:
            return HTTPConnection(host, port, self._timeout_s)
        return HTTPSConnection(host, port, timeout=self._timeout_s, context=self._ssl_context)

    def _send_request(self, method: str, path: str, body: str | None, timeout_s: float | None) -> JsonObject:
        hint = "name the broker's http:// listener with --url"
        try:
            with closing(self._create_connection()) as connection:
                connection.request(method, f"{self._uri.path.rstrip('/')}/api/{path}", body, self._headers)
                if body is not None:
                    hint = "the operation may have been carried out partly or fully; check before retrying"
                connection.sock.settimeout(timeout_s)
                response = connection.getresponse()
                response_body: JsonObject = json.loads(response.read())
                error_message = (
                    "" if response.status == 200 else escape_control_chars(response_body["error"]["message"])
                )
        except OSError as error:
            reason = f"no response from {self._uri}: {error.strerror or error}"
            raise UnreachableError(escape_control_chars(f"{reason}; {hint}")) from None
        except HTTPException, ValueError, LookupError, TypeError:
            raise UnreachableError(f"{self._uri} is not the HTTP listener of a zbroker; check --url") from None
        if response.status == 401:
            error_message += " (log in with --url http://USER:PASSWORD@HOST:PORT, or put that in ZBROKER_URL)"
        if error_message:
            raise (NoWorkersError if response.status == 503 else click.ClickException)(error_message)
        return response_body


def with_admin_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add the --url and --json options, and pass `admin` and `as_json` to `command`."""

    @click.option(
        "-u", "--url", envvar="ZBROKER_URL", default=f"http://127.0.0.1:{_DEFAULT_PORT}", show_default=True,
        show_envvar=True, help="The broker's HTTP listener, with any credentials.", callback=redact_process_title,
    )  # fmt: skip
    @click.option("--json", "as_json", is_flag=True, help="Print the API's JSON response.")
    @wraps(command)
    def run(url: str, **arguments: Any) -> None:
        command(admin=AdminClient(url), **arguments)

    return run


def complete_destination(context: click.Context, _: click.Parameter, prefix: str) -> list[str]:
    try:
        admin = AdminClient(context.params["url"], _COMPLETION_TIMEOUT_S)
        rows = [row for kind in ("destinations", "subscriptions") for row in admin.get(kind, filter=prefix)["items"]]
    except click.ClickException, BrokerError:
        return []
    names = [row["name"] if prefix.startswith("queue:") else row["name"].removeprefix("queue://") for row in rows]
    return [name for name in names if name.startswith(prefix) and _SHELL_SAFE_NAME.fullmatch(name) and name[0] != "-"]


destination_argument = click.argument("destination", shell_complete=complete_destination)
