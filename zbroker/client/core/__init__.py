"""The client's sans-I/O state and operations, which a driver runs."""
