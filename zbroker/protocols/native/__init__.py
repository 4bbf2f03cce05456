"""The native protocol of zbroker's Python client: CBOR commands with batches of messages."""
