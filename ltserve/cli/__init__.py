"""The `lt-*` commands."""
