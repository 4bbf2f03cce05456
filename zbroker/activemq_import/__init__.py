"""Converts the data directory of a stopped ActiveMQ to a zbroker journal."""
