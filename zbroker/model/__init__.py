"""Messages, destinations, selectors, URIs and errors. Imports only `zbroker.util`, and does no I/O."""
