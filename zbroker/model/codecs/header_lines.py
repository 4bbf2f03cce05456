"""Properties as STOMP 1.2 header lines: `name:value\\n` in UTF-8, with backslash escapes."""

import re
from typing import Final

_ESCAPE_PATTERN: Final = re.compile(r"\\[\\cnr]")
_HEADER_LINES_PATTERN: Final = re.compile(r"(?:(?!content-length:)[^\n\r:\0]*:[^\n\0]*\n)*+")
_CHARACTERS_BY_ESCAPE: Final = {"\\\\": "\\", "\\c": ":", "\\n": "\n", "\\r": "\r"}


def is_escape_free(text: str) -> bool:
    """Whether `text` has no control character below 14, colon or backslash. This is the fast path of `escape`."""
    for index in range(len(text)):
        code_point = ord(text[index])
        if code_point < 14 or code_point == 58 or code_point == 92:
            return False
    return True


def escape(text: str) -> str:
    if is_escape_free(text):
        return text
    return text.replace("\\", "\\\\").replace(":", "\\c").replace("\n", "\\n").replace("\r", "\\r")


def unescape(text: str) -> str:
    """Decode the escape sequences in `text`. Undefined sequences are left unchanged, as in ActiveMQ."""
    return _ESCAPE_PATTERN.sub(_decode_escape, text) if "\\" in text else text


def _decode_escape(match: re.Match[str]) -> str:
    return _CHARACTERS_BY_ESCAPE[match[0]]


def validate_properties(raw: bytes) -> None:
    """Raise ValueError if `raw` could end a frame's headers or body. STOMP consumers receive it unchanged."""
    if not _HEADER_LINES_PATTERN.fullmatch(raw.decode()):
        raise ValueError("its STOMP headers are not lines of properties")


def decode_properties(raw: bytes) -> dict[str, object]:
    properties: dict[str, object] = {}
    for line in raw.decode().split("\n"):
        if line:
            name, _, value = line.partition(":")
            properties[unescape(name)] = unescape(value)
    return properties
