"""The run queue, futures and locks of a worker. No I/O."""
