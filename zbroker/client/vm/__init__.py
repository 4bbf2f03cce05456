"""The client side of vm://: locating or starting the broker, and the shared-memory transport."""
