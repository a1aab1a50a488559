"""A port that is chosen for a server stays free until the server binds it."""

import socket
import sys

import pytest

from ltserve.host.ports import free_port


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is known to pass over a port in TIME_WAIT")
def test_a_chosen_port_goes_only_to_a_server_that_names_it():
    chosen = {free_port() for _ in range(50)}
    for _ in range(3000):  # about 20 of these would collide if the ports were merely closed
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in chosen
    for port in chosen:
        socket.create_server(("127.0.0.1", port)).close()
