"""gRPC: our own protocol, the Open Inference Protocol, health and reflection."""

import os

# Read as grpc is imported. Workers are started by exec, and need none of its care for forks.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or it logs each failed handshake
