"""What can be told from a host's name or address."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Names are not looked up: whoever owns one can point it anywhere."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
