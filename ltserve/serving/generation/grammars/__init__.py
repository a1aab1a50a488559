"""Constrained decoding: a grammar is validated in a subprocess, compiled on a thread, and then masks each token."""
