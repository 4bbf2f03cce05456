"""Writes responses, errors and other commands to an OpenWire client."""

from typing import Final, final

from mypy_extensions import i64

from zbroker.model.errors import BrokerError
from zbroker.protocols.openwire.commands import CONNECTION_ERROR, EXCEPTION_RESPONSE, RESPONSE
from zbroker.protocols.openwire.decoder import StructView
from zbroker.protocols.openwire.encoder import FrameTemplate, Placeholder, TemplateValues, write_frame
from zbroker.protocols.openwire.exceptions import build_throwable
from zbroker.protocols.openwire.layout import MAX_VERSION, OpenWireStruct
from zbroker.protocols.output_buffer import OutputBuffer
from zbroker.util.rate_limited_log import RateLimitedLog

_COMMAND_ID_INDEX: Final[i64] = RESPONSE.get_field_index("command_id")
_RESPONSE_REQUIRED_INDEX: Final[i64] = RESPONSE.get_field_index("response_required")
# A Response has the same encoding in every version.
_RESPONSE_TEMPLATE: Final = FrameTemplate(RESPONSE.build_struct(correlation_id=Placeholder(0)), MAX_VERSION)


class ResponseCallback:
    """A session token for a command whose result needs more than a Response. Other tokens are command ids."""

    def complete(self, error: BrokerError | None) -> None:
        """Handle the command's result."""


@final
class CommandWriter:
    """Encodes commands in the negotiated protocol version and appends them to the connection's output."""

    def __init__(
        self, output: OutputBuffer, remote_address: str, version: int, uses_jakarta: bool, failure_log: RateLimitedLog
    ) -> None:
        self._failure_log = failure_log
        self.output = output
        self._remote_address = remote_address
        self.version = version
        self._uses_jakarta = uses_jakarta
        self._template_values = TemplateValues()

    def get_command_id(self, view: StructView) -> int | None:
        """Return the command's id, or None if it requests no response."""
        if view.is_null(_RESPONSE_REQUIRED_INDEX):
            return None
        return view.read_int(_COMMAND_ID_INDEX)

    def write_command(self, command: OpenWireStruct) -> None:
        write_frame(self.output.get_writer(), command, self.version)

    def write_response(self, token: object, error: BrokerError | None) -> None:
        if isinstance(token, ResponseCallback):
            token.complete(error)
        elif error is not None:
            self.write_exception_response(token, error, False)
        elif isinstance(token, int):
            self._template_values.numbers[0] = token
            _RESPONSE_TEMPLATE.write(self.output.get_writer(), self._template_values)

    def write_exception_response(self, command_id: object, error: BrokerError, is_xa: bool) -> None:
        if command_id is not None:
            throwable = build_throwable(error, self._uses_jakarta, is_xa)
            self.write_command(EXCEPTION_RESPONSE.build_struct(correlation_id=command_id, exception=throwable))
        else:
            # Log it too: no call waits for this error, and the application may have no ExceptionListener.
            self._failure_log.warn(
                "an asynchronous command from %s failed: %s",
                self._remote_address,
                error,
                key=(self._remote_address, error.code),
            )
            self.write_connection_error(error)

    def write_connection_error(self, error: BrokerError) -> None:
        """Report `error` to the JMS connection's ExceptionListener."""
        self.write_command(CONNECTION_ERROR.build_struct(exception=build_throwable(error, self._uses_jakarta)))
