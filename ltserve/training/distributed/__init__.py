"""Training on several ranks: process groups, sharded weights and fault-tolerant replicas."""
