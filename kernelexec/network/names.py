"""A sandbox's name server. It looks nothing up: each allowed name gets a made-up address that stands for it."""

import ipaddress
import struct
import zlib

from kernelexec.network.rules import AllowList, as_address, is_name

MAX_NAMES = 50_000

# This range is set aside for tests of networks, so it is no real host's.
_FIRST, _COUNT = ipaddress.IPv4Address("198.18.0.2"), 2**17 - 4
_HEADER = struct.Struct(">HHHHHH")
_ANSWER, _NO_SUCH_NAME, _IPV4 = 0x8180, 3, 1
_SECONDS_TO_LIVE = 60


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

    def answer(self, query: bytes) -> tuple[bytes, str | None]:
        """Returns the reply to a DNS query, and the name that it refuses, if any. Raises `ValueError` for a bad one."""
        labels, at = [], _HEADER.size
        while at < len(query) and (length := query[at]):
            labels.append(query[at + 1 : at + 1 + length])
            at += 1 + length
        question = query[_HEADER.size : at + 5]
        if len(query) < at + 5:
            raise ValueError("the query is cut short")
        name, wants_ipv4 = b".".join(labels).decode("ascii").lower(), question[-4:-2] == _IPV4.to_bytes(2)
        address = self.address_of(name) if is_name(name) and self._allowed.names(name) else None
        record = b""
        if address and wants_ipv4:
            packed = ipaddress.IPv4Address(address).packed
            record = struct.pack(">HHHIH4s", 0xC000 | _HEADER.size, _IPV4, 1, _SECONDS_TO_LIVE, len(packed), packed)
        header = _HEADER.pack(
            int.from_bytes(query[:2]), _ANSWER | (0 if address else _NO_SUCH_NAME), 1, bool(record), 0, 0
        )
        # Clients ask for both kinds of address, which is one attempt.
        return header + question + record, name if wants_ipv4 and not address and is_name(name) else None
