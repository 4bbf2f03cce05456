"""Users, passwords, access control lists, TLS contexts and peer authentication."""
