"""Adapters by name, and the jobs that make them."""
