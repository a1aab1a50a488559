"""The OpenAI-compatible HTTP API, with vLLM's names where OpenAI has none."""
