"""The admin process: the HTTP API, metrics and the console."""
