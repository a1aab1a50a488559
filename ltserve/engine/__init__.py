"""Request state, scheduling and KV cache management. All of it runs in the front process (the API server)."""
