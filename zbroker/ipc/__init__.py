"""Messaging between workers, and from a worker to the store. No I/O."""
