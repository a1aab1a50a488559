"""The server's fine-tuning jobs: their states, their queue and their events."""
