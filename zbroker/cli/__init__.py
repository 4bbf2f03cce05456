"""The `zbroker` command-line interface."""
