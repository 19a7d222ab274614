import socket
import sys

import pytest

from chatflow.runtime import ports
from chatflow.runtime.ports import reserved_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it rests on how Linux chooses ports")


@pytest.fixture(autouse=True)
def released_afterwards(monkeypatch):
    monkeypatch.setattr(ports, "_reservations", reservations := [])
    yield
    for reservation in reservations:
        reservation.close()


@pytest.mark.parametrize("reuses_address", [0, 1])
def test_no_socket_that_asks_for_any_port_gets_a_reserved_one(reuses_address):
    """Linux draws from 7,000 to 14,000 ports. Without the reservations, dozens of these draws would hit one."""
    reserved, drawn = {reserved_port() for _ in range(100)}, set()
    for _ in range(5000):
        with socket.socket() as rival:
            rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuses_address)
            rival.bind(("127.0.0.1", 0))
            drawn.add(rival.getsockname()[1])
    assert len(reserved) == 100 and not reserved & drawn


def test_a_reserved_port_refuses_connections_until_its_server_listens():
    address = ("127.0.0.1", reserved_port())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    with socket.create_server(address) as server, socket.create_connection(address) as client:
        accepted, peer = server.accept()
        with accepted:
            assert peer == client.getsockname()
