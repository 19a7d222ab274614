"""Chooses ports for servers that run in another process and must be told their port before they start."""

import socket

_reservations: list[socket.socket] = []


def reserved_port() -> int:
    """A TCP port that Linux will not assign as an ephemeral port for as long as this process lives.

    A port that is merely free now can go to anyone's connection or listener before the server is up. So a socket
    stays bound to it and never listens. A server that sets SO_REUSEADDR, as those of Ray, Go and Node.js do, can
    still listen there.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    _reservations.append(reservation)
    return int(reservation.getsockname()[1])
