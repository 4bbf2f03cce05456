"""The broker's log: one line per event, on standard error, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

_CONTROL_CHAR_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(0x7F, 0xA0))} | {
    0x2028: " ",
    0x2029: " ",
}
_role = "supervisor"
_is_json = False


class _LogFormatter(logging.Formatter):
    """Escapes control characters, so that quoted client input cannot forge a log line or control a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        traceback_text = self.formatException(record.exc_info) if record.exc_info else ""
        if _is_json:
            timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            fields = {"time": timestamp, "level": record.levelname, "process": _role, "message": record.getMessage()}
            return json.dumps(fields | ({"traceback": traceback_text} if traceback_text else {}))
        # The "|" prefix keeps a traceback line from being parsed as a log event.
        lines = [f"{self.formatTime(record)} {record.levelname} {_role}: {record.getMessage()}"]
        lines += [f"| {line}" for line in traceback_text.split("\n") if traceback_text]
        return "\n".join(line.translate(_CONTROL_CHAR_ESCAPES) for line in lines)


def set_role(role: str) -> None:
    global _role
    _role = role


def set_format(format_name: str) -> None:
    global _is_json
    _is_json = format_name == "json"


def log_as_json(error: Exception) -> bool:
    """Log the fatal `error` if the log format is JSON. Return whether it was logged."""
    if _is_json:
        logging.getLogger("zbroker").error("%s", error)
    return _is_json


def start_logging() -> None:
    """Install the formatter on the root logger, because library warnings may also quote client input."""
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    logging.getLogger().addHandler(handler)
    logging.getLogger("zbroker").setLevel(logging.INFO)
    logging.captureWarnings(True)
