"""Reads settings from TOML, activemq.xml and flags, and validates them."""
