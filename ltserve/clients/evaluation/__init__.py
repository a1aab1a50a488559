"""Scores models on a training file, through any OpenAI-style server."""
