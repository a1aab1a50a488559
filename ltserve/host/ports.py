"""Chooses a port for a server that another process will start."""

import socket


def free_port() -> int:
    """Returns a loopback port that the server must bind with SO_REUSEADDR, as most do.

    The port is left in TIME_WAIT, so that Linux gives it to no program that asks for any free port for a minute.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname(), timeout=30):
        probe.accept()[0].close()
        return int(probe.getsockname()[1])
