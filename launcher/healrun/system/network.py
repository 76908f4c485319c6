"""Tells whether something listens on a port."""

import socket

REFUSED = "refuses the connection"
_SECONDS_TO_ANSWER = 3.0


def check_port(host: str, port: int) -> str | None:
    """What is wrong, to follow the address. Only REFUSED proves that nothing listens there."""
    try:
        socket.create_connection((host, port), _SECONDS_TO_ANSWER).close()
    except (socket.gaierror, UnicodeError):
        return "has a name that does not resolve"
    except ConnectionRefusedError:
        return REFUSED
    except TimeoutError:
        return "does not answer, as with a firewall or the wrong interface"
    except OSError as error:
        return f"cannot be reached ({error.strerror}), as with the wrong interface"
    return None
