"""The protocol-independent state of a connection: login, producers, consumers and transactions. No I/O."""
