"""Lets compiled code run signal handlers. Python runs them only in interpreted code, so this is never compiled."""

# Bounds each wait, which a signal does not interrupt if it arrives just before the wait or in another thread.
SIGNAL_CHECK_INTERVAL_S = 0.25


def run_signal_handlers() -> None:
    """Intentionally empty: entering an interpreted function runs pending signal handlers."""
