"""Channels between the broker's processes: control, connection migration, ZeroMQ and the store's socket."""
