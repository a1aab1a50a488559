"""One service that turns text requests into the engine's token requests, and the protocols that expose it."""
