"""Serves the admin process's queries and commands inside a worker."""
