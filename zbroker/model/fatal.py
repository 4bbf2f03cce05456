"""The exception that ends a broker process."""


class FatalError(BaseException):
    """Shared state may be inconsistent; the cause is in `__cause__`.

    It does not derive from `Exception`, so a handler that isolates one connection or request cannot catch it.
    """
