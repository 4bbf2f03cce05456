"""The route table, and the mapping from a destination to queues and subscribers. No I/O."""
