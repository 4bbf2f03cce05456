"""The Python client: public APIs, I/O drivers, transports and the sans-I/O core."""
