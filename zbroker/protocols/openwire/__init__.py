"""OpenWire, the protocol of ActiveMQ's JMS clients and network connectors."""
