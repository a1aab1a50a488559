"""Validates and runs inference requests, independently of the protocol that brought them."""
