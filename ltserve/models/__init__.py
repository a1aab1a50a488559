"""Architectures, one short file each, and the checkpoints that fill them."""
