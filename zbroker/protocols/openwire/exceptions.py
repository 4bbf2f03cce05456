"""Maps the broker's errors to the Java exceptions that a JMS client throws."""

from typing import Final

from zbroker.model.errors import BrokerError

_JMS_CLASSES_BY_ERROR_CODE: Final = {
    "invalid-client-id": "InvalidClientIDException",
    "invalid-destination": "InvalidDestinationException",
    "invalid-selector": "InvalidSelectorException",
    "invalid-message": "MessageFormatException",
    "invalid-request": "IllegalStateException",
    "no-space": "ResourceAllocationException",
    "transaction-rolled-back": "TransactionRolledBackException",
}
_XA_RBROLLBACK: Final = 100
_XAER_NOTA: Final = -4
_XAER_PROTO: Final = -6
_XA_CODES_BY_ERROR_CODE: Final = {
    "transaction-rolled-back": _XA_RBROLLBACK,
    "unknown-transaction": _XAER_NOTA,
    "transaction": _XAER_PROTO,
}
# At up to six bytes each, these fit the 65,535 bytes of an OpenWire string.
_MAX_TEXT_CHARACTERS: Final = 10_000


def build_throwable(error: BrokerError, uses_jakarta: bool, is_xa: bool = False) -> tuple[str, str]:
    """Return the Java class name and the message for `error`. `uses_jakarta` selects the package of JMS classes."""
    text = str(error)[:_MAX_TEXT_CHARACTERS]
    if is_xa and error.code in _XA_CODES_BY_ERROR_CODE:
        # Only the class and text of an exception are sent, so the client parses the code from the text.
        return "javax.transaction.xa.XAException", f"{text}, xaErrorCode:{_XA_CODES_BY_ERROR_CODE[error.code]}"
    if error.code == "access-denied":
        return "java.lang.SecurityException", text
    package = "jakarta.jms" if uses_jakarta else "javax.jms"
    return f"{package}.{_JMS_CLASSES_BY_ERROR_CODE.get(error.code, 'JMSException')}", text
