"""The API server: it turns HTTP and gRPC requests into the engine's token requests, and the results into replies."""
