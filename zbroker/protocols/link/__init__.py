"""The wire protocol of a network link between two brokers."""
