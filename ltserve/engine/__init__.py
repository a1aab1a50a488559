"""The front process's half of generation: all request state, the scheduler, and the worker's supervision."""
