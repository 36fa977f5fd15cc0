"""What an address, as users write it, says about the servers behind it."""

from __future__ import annotations

import ipaddress
import socket
from dataclasses import dataclass

_Ip = ipaddress.IPv4Address | ipaddress.IPv6Address


def _literal(ip: _Ip, port: int) -> str:
    return f"ipv4:{ip}:{port}" if ip.version == 4 else f"ipv6:[{ip}]:{port}"


def _split(text: str) -> tuple[_Ip | str, int]:
    host, _, port = text.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"address {text!r}: expected HOST:PORT, unix:PATH or a list of IP:PORT")
    try:
        return ipaddress.ip_address(host.strip("[]")), int(port)
    except ValueError:
        return host, int(port)


@dataclass(frozen=True)
class Address:
    target: str  # for gRPC
    single: bool = False  # whether every connection surely reaches the same server
    local: bool = False  # whether all of them are on this host
    endpoints: tuple[str, ...] = ()  # a target for each literal address
    host: str | None = None  # the name to resolve, if there is one
    port: int = 0
    unix_path: str | None = None

    @staticmethod
    def parse(text: str) -> Address:
        text = text.strip()
        if text.startswith("unix:"):
            return Address(text, True, True, unix_path=text[5:].removeprefix("//"))
        if text.startswith("unix-abstract:"):
            return Address(text, True, True)
        rest = text.removeprefix("dns:///").removeprefix("ipv4:").removeprefix("ipv6:")
        if ":/" in rest and not rest.startswith(("http:", "https:")):
            return Address(text)  # another of gRPC's resolvers

        items = [_split(item) for item in rest.split(",")]
        host, port = items[0]
        if isinstance(host, str) and len(items) == 1:
            local = host.lower() == "localhost"
            return Address(f"dns:///{rest}", local, local, host=host, port=port)
        ips = [(ip, port) for ip, port in items if not isinstance(ip, str)]
        if len(ips) < len(items) or len({ip.version for ip, _ in ips}) > 1:
            raise ValueError(f"address {text!r}: a list must hold IP addresses of one family")
        endpoints = tuple(_literal(ip, port) for ip, port in ips)
        target = endpoints[0][:5] + ",".join(endpoint[5:] for endpoint in endpoints)
        local = all(ip.is_loopback or ip.is_unspecified for ip, _ in ips)
        return Address(target, len(ips) == 1, local, endpoints)

    @property
    def listable(self) -> bool:
        """Whether its replicas can be told without gRPC's own resolvers."""
        return self.single or bool(self.endpoints) or self.host is not None

    def replicas(self) -> tuple[str, ...]:
        """A target for each replica, as of now. Where they cannot be listed, just `target`."""
        if self.endpoints:
            return self.endpoints
        if self.single or self.host is None:
            return (self.target,)
        try:
            found = socket.getaddrinfo(
                self.host, None, type=socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG
            )
        except OSError:
            return (self.target,)
        targets = {_literal(ipaddress.ip_address(entry[4][0]), self.port) for entry in found}
        # Behind a proxy even one address may be out of reach; the name itself never is.
        return tuple(sorted(targets)) if len(targets) > 1 else (self.target,)
