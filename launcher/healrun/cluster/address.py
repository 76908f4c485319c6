"""Where a node can be reached, and what it means when it cannot."""

import ipaddress
import socket
from typing import NamedTuple


class Address(NamedTuple):
    """This is the address of the store that every node keeps open, so that any of them can lead."""

    id: str
    host: str  # empty for the endpoint's host, which each node knows by a name of its own
    port: int


def is_this_machine(host: str) -> bool:
    """Compare by address, since a machine often does not know the name by which others call it."""
    try:
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
            with socket.socket(family, kind) as probe:
                probe.connect((address[0], 9))  # sends nothing
                if probe.getsockname()[0] == address[0] or _is_loopback(str(address[0])):
                    return True
    except (OSError, UnicodeError):
        pass
    return host in (socket.gethostname(), socket.gethostname().partition(".")[0])


def own_host(endpoint: str) -> str:
    """Return our address on the interface that leads to the endpoint. Unlike a host name, it needs no resolving."""
    if is_this_machine(endpoint):
        return ""
    for family, kind, _, _, address in socket.getaddrinfo(endpoint, 9, type=socket.SOCK_DGRAM):
        with socket.socket(family, kind) as probe:
            if not probe.connect_ex(address):
                return str(probe.getsockname()[0])
    return socket.getfqdn()


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback
