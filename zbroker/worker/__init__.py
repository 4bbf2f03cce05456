"""The composition root of a worker: creates its components and connects them. No I/O."""
