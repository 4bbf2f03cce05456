"""Client-facing I/O: listening sockets, transport filters, vm:// ring buffers and multicast discovery."""
