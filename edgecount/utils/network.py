"""Classification of host addresses."""

from contextlib import suppress
from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    """Return True for `localhost` and for loopback IP addresses. No name is resolved."""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
