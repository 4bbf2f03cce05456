"""Sans-I/O layers between a client's socket and its protocol handler. `Acceptor` stacks them for each connection."""
