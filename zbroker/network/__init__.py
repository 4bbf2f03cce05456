"""Networks of brokers: demand propagation between brokers, and exactly-once message forwarding over links."""
