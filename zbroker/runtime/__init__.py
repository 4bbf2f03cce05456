"""The supervisor, and the entry point of each child process, which connects the broker's logic to I/O."""
