"""Wire protocols: converts a connection's bytes to session calls, and results and deliveries to bytes. Does no I/O.

Each protocol is one directory with a `FrameParser`, a `ProtocolHandler` and its message conversion, and has an entry
in `builtin.py`.
"""
