"""A sandbox's name server. No query is passed on, and all that the host looks up for one is spelled in the list."""

import asyncio
import contextlib
import importlib
from collections.abc import Callable

import dns.exception
import dns.message
import dns.rcode
import dns.rdata
import dns.rrset
from dns.rdatatype import RdataType

from kernelexec.background import cancel_and_wait
from kernelexec.network.names import Names
from kernelexec.network.rules import AllowList, is_name

RESOLVER_SETTINGS = "/etc/resolv.conf"
MAX_LOOK_UPS = 16
"""A kernel can have this many under way. A further query is dropped, and its client asks again."""

# A service's name could hold data, so any other has to be listed whole.
_KNOWN_SERVICE = "_mongodb._tcp."
_LOOKED_UP = (RdataType.SRV, RdataType.TXT)
# Clients ask for these beside an IPv4 address, and do without them.
_OPTIONAL = (RdataType.AAAA, RdataType.CNAME, RdataType.HTTPS, RdataType.PTR, RdataType.SVCB)
_SECONDS_TO_LIVE = 60
# Nothing listens for TCP here, so a long reply is sent whole. Loopback carries this much.
_MOST_REPLY_BYTES = 65_000

Send = Callable[[bytes], object]


class NameServer:
    """Answers with made-up addresses, and with the real SRV and TXT records of names that are listed exactly."""

    def __init__(
        self,
        allowed: AllowList,
        names: Names,
        on_unlisted: Callable[[str], None],
        on_look_up: Callable[[str, str | None], None],
        on_notice: Callable[[str], None],
    ) -> None:
        """`on_unlisted` gets a name that has no address. `on_look_up` gets one for other records, and any refusal."""
        self._allowed = allowed
        self._names = names
        self._exact = {rule.host for rule in allowed.rules if not rule.is_pattern}
        self._on_unlisted = on_unlisted
        self._on_look_up = on_look_up
        self._on_notice = on_notice
        self._look_ups: set[asyncio.Task[None]] = set()

    def answer(self, packet: bytes, send: Send) -> None:
        """Sends the reply to a query, now or once it is known. Anything but a query is ignored."""
        try:
            query = dns.message.from_wire(packet, question_only=True)
            (question,) = query.question
            reply = dns.message.make_response(query, recursion_available=True)
        except (dns.exception.DNSException, ValueError):
            return
        name, kind = question.name.to_text(omit_final_dot=True).lower(), question.rdtype
        address = self._names.address_of(name) if is_name(name) and self._allowed.names(name) else None
        host = name.removeprefix(_KNOWN_SERVICE) if kind == RdataType.SRV else name
        if kind in _LOOKED_UP and is_name(name) and not self._exact.isdisjoint((name, host)):
            if len(self._look_ups) < MAX_LOOK_UPS:
                self._on_look_up(name, None)
                self._look_ups.add(task := asyncio.create_task(self._look_up(name, kind, reply, send)))
                task.add_done_callback(self._look_ups.remove)
            return
        if kind == RdataType.A and address:
            _add_records(reply, [dns.rdata.from_text("IN", kind, address)])
        elif kind == RdataType.A and is_name(name):
            self._on_unlisted(name)
        elif kind not in _OPTIONAL and is_name(name):
            is_possible = kind in _LOOKED_UP
            reason = f"the list needs the exact name {host}" if is_possible else "only SRV and TXT records are fetched"
            self._on_look_up(name, reason)
            self._advise(name, kind, f"was refused: {reason}")
        reply.set_rcode(dns.rcode.NOERROR if address else dns.rcode.NXDOMAIN)
        _send(reply, send)

    async def close(self) -> None:
        await cancel_and_wait(*self._look_ups)

    async def _look_up(self, name: str, kind: RdataType, reply: dns.message.Message, send: Send) -> None:
        """Makes a query of its own, so that not even the id or the capitals of the sandbox's get out."""
        try:
            records = await _resolve(name, kind)
            _add_records(reply, records or [])
            reply.set_rcode(dns.rcode.NXDOMAIN if records is None else dns.rcode.NOERROR)
        except (dns.exception.DNSException, OSError, ValueError):  # The message would name the host's name servers.
            reply.set_rcode(dns.rcode.SERVFAIL)
            self._advise(name, kind, "failed: the host got no answer from a name server")
        _send(reply, send)

    def _advise(self, name: str, kind: RdataType, problem: str) -> None:
        self._on_notice(f"The {RdataType.to_text(kind)} look-up of {name} {problem}.")


async def _resolve(name: str, kind: RdataType) -> list[dns.rdata.Rdata] | None:
    """Returns a name's records from the host's name servers, or None if there is no such name."""
    await asyncio.to_thread(importlib.import_module, "dns.asyncresolver")  # It is slow, and few sessions need it.
    from dns.asyncresolver import Resolver
    from dns.resolver import NXDOMAIN

    try:
        return list(await Resolver(RESOLVER_SETTINGS).resolve(f"{name}.", kind, raise_on_no_answer=False))
    except NXDOMAIN:
        return None


def _add_records(reply: dns.message.Message, records: list[dns.rdata.Rdata]) -> None:
    if records:
        reply.answer.append(dns.rrset.from_rdata_list(reply.question[0].name, _SECONDS_TO_LIVE, records))


def _send(reply: dns.message.Message, send: Send) -> None:
    with contextlib.suppress(OSError):
        send(reply.to_wire(max_size=_MOST_REPLY_BYTES, prefer_truncation=True))
