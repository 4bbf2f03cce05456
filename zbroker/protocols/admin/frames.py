"""Defines the admin protocol's frames: a header, then a payload. Responses may arrive in any order."""

from struct import Struct
from typing import Final

MAGIC_BYTE: Final = 0xF3
# MAGIC_BYTE, target worker index, request id, payload size.
REQUEST_HEADER: Final = Struct("<BHQI")
# Error flag, request id, payload size. The payload of an error is its code, a space and its text.
RESPONSE_HEADER: Final = Struct("<?QI")
