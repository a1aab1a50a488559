"""The service over HTTP, in OpenAI's dialect, with vLLM's names where OpenAI has none."""
