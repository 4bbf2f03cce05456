"""Message storage: the journal for persistent messages, and the spool for paged-out non-persistent messages."""
