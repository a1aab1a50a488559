"""Ranks: how sizes are shared out among them, and how they reach each other."""
