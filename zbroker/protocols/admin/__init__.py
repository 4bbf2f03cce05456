"""The private RPC protocol between the admin process and the workers."""
