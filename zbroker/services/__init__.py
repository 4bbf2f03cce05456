"""Worker-wide services that sessions use: authentication, advisories, destinations, scheduling. No I/O."""
