"""Keeping agents' requests away from the proxy that the environment's variables name."""

import os

LOOPBACK = "127.0.0.1"
_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")


def exempt_loopback_from_proxies() -> None:
    """A proxy cannot reach the endpoint, and would see each key and prompt.

    Clients read these variables themselves, and child processes inherit them.
    """
    if not any(map(os.environ.get, _PROXY_VARIABLES)):
        return
    # Clients differ in which of the two spellings they prefer.
    for name, other in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
        hosts = os.environ.get(name) or os.environ.get(other, "")
        if hosts != "*" and LOOPBACK not in map(str.strip, hosts.split(",")):
            hosts = f"{hosts},{LOOPBACK}".lstrip(",")
        os.environ[name] = hosts
