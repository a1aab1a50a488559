"""Compile a language model to one `.pt2` file and serve it."""

__version__ = "0.1.0"
