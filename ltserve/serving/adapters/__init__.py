"""The adapters that a server serves, and their versioned names: promotion, canaries and rollback across replicas."""
