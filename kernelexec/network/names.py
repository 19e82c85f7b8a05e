"""Gives each allowed name a made-up address, which stands for it in a sandbox."""

import ipaddress
import zlib

from kernelexec.network.rules import AllowList, as_address

MAX_NAMES = 50_000

# This range is set aside for tests of networks, so it is no real host's.
_FIRST, _COUNT = ipaddress.IPv4Address("198.18.0.2"), 2**17 - 4


class Names:
    """The addresses that stand for names in one sandbox."""

    def __init__(self, allowed: AllowList) -> None:
        self._allowed = allowed
        self._hosts: dict[str, str] = {}
        for rule in allowed.rules:
            if not rule.is_pattern:
                self.address_of(rule.host)

    def address_of(self, host: str) -> str | None:
        """Returns where a sandbox finds a host. It is the same in every kernel, unless two names collide."""
        if as_address(host) or host == "localhost":
            return host if as_address(host) else "127.0.0.1"
        number = zlib.crc32(host.encode())
        while self._hosts.get(address := str(_FIRST + number % _COUNT), host) != host:
            number += 1
        if address in self._hosts or len(self._hosts) < MAX_NAMES:
            self._hosts[address] = host
            return address
        return None

    def host_at(self, address: str, port: int) -> str:
        """Returns the name or the address that a connection to this address is meant for."""
        if (
            address == "127.0.0.1"
            and self._allowed.allows("localhost", port)
            and not self._allowed.allows(address, port)
        ):
            return "localhost"
        return self._hosts.get(address, address)
