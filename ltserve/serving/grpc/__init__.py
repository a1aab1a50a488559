"""gRPC: our own protocol, the Open Inference Protocol, health and reflection."""

import os

# grpc reads these on import. Workers are started by exec, so its fork support is not needed.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # otherwise it logs each failed handshake
