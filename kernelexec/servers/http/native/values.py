"""Variables and seeds, between their forms on the wire and the engine."""

import datetime
import decimal
import json
import uuid
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from kernelexec import protocol
from kernelexec.backend.interface import SessionBackend
from kernelexec.backend.seeds import Seed, check_name
from kernelexec.client.transfer import MAX_JSON_BYTES
from kernelexec.errors import LimitError, OptionError, VariableError
from kernelexec.packing import unpack_for_kernel
from kernelexec.servers.http.refusals import Refusal

_latest_seeds: weakref.WeakKeyDictionary[SessionBackend, dict[str, Seed]] = weakref.WeakKeyDictionary()


def to_json(name: str, value: object) -> bytes:
    """Piece by piece, since a small value whose parts are shared can be endless as JSON."""
    text = bytearray()
    try:
        for piece in json.JSONEncoder(allow_nan=False, default=_simplify).iterencode({"value": value}):
            text += piece.encode()
            if len(text) > MAX_JSON_BYTES:
                raise LimitError(f"As JSON, the value of {name!r} is larger than {MAX_JSON_BYTES >> 20} MB.")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise VariableError(f"The value of {name!r} has no JSON form: {error}") from None
    return bytes(text)


def _simplify(value: Any) -> object:
    if isinstance(value, set | frozenset | range):
        if len(value) > MAX_JSON_BYTES // 8:
            raise ValueError("it has too many items")
        return list(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID | PurePath):
        return str(value)
    if hasattr(value, "to_json") and hasattr(value, "iloc"):
        return json.loads(value.to_json(orient="records", date_format="iso", double_precision=15))
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


@dataclass
class Offers:
    """A request's seeds, with those values that came along."""

    offers: dict[str, protocol.SeedOffer]
    uploaded: dict[str, object]

    @classmethod
    def read(cls, given: Mapping[str, protocol.SeedOffer]) -> "Offers":
        offers = {check_name(name): offer for name, offer in given.items()}
        uploaded: dict[str, object] = {}
        for name, offer in offers.items():
            if offer.data is not None and offer.json_text is not None:
                raise OptionError(f"Invalid seed {name!r}: it should have data or json_text, not both")
            if offer.data is not None:
                uploaded[name] = unpack_for_kernel(protocol.from_base64(offer.data, f"seed {name!r}"))
            elif offer.json_text is not None:
                try:
                    uploaded[name] = json.loads(offer.json_text)
                except (ValueError, RecursionError) as error:
                    raise OptionError(f"Invalid seed {name!r}: its json_text should be JSON ({error})") from None
        return cls(offers, uploaded)

    def seeds_for(self, session: SessionBackend) -> dict[str, Seed]:
        """To be called in the session's turn, so that no other client's seeds come in between."""
        latest = _latest_seeds.setdefault(session, {})
        seeds, missing = {}, []
        for name, offer in self.offers.items():
            held = latest[name] if name in latest and latest[name].digest == offer.digest else None
            if held and not offer.forced:
                seeds[name] = held
            elif held or name in self.uploaded:
                seeds[name] = Seed(name, held.value if held else self.uploaded[name], forced=offer.forced)
                seeds[name].digest = offer.digest
            else:
                missing.append(name)
        if missing:
            message = f"Send the request again with the values of these seeds: {', '.join(missing)}"
            raise Refusal(409, message, "VariableError", reason="missing_seeds", missing_seeds=missing)
        latest.update(seeds)
        return seeds
