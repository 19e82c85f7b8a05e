"""The routes for variables as JSON and for seeds, which suit clients that are not written in Python."""

import asyncio
import json
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response

from kernelexec.backends.seeds import Offers, Seed, SeedOffer
from kernelexec.background import wait
from kernelexec.errors import LimitError, OptionError, VariableError
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.transfer import MAX_JSON_BYTES
from kernelexec.operations.sessions import OfferSeeds
from kernelexec.operations.state import Configure, GetVariable, SetVariable
from kernelexec.packing import check_name, unpack_for_kernel
from kernelexec.remote.http import protocol
from kernelexec.servers.http.native.replies import SESSION, Create, Segment, reply
from kernelexec.servers.http.native.sessions import Sessions
from kernelexec.servers.http.service import Service
from kernelexec_kernel.values.plain import to_plain


def add_routes(app: FastAPI, service: Service, sessions: Sessions) -> None:
    @app.get(f"{SESSION}/variables/{{name}}", response_model=protocol.JsonVariable)
    async def get_variable(
        request: Request, session: Segment, name: Segment, language: str = PYTHON, create: Create = False
    ) -> Response:
        """Returns a variable as JSON. An array or a set is a list, a date ISO text, and a DataFrame a list of
        rows that include its index.
        """
        name = protocol.from_segment(name)
        with service.admit():
            async with sessions.using(request, session, create) as handle:
                value = await wait(handle.perform(GetVariable(name=name, language=language)))
                return reply(await asyncio.to_thread(_to_json, name, value))

    @app.put(f"{SESSION}/variables/{{name}}", status_code=204)
    async def set_variable(
        request: Request,
        session: Segment,
        name: Segment,
        body: protocol.JsonVariable,
        language: str = PYTHON,
        create: Create = False,
    ) -> None:
        """Sets a variable from JSON."""
        with service.admit():
            async with sessions.using(request, session, create) as handle:
                await wait(
                    handle.perform(SetVariable(name=protocol.from_segment(name), value=body.value, language=language))
                )

    @app.post(f"{SESSION}/seeds", status_code=204)
    async def offer_seeds(
        request: Request, session: Segment, body: protocol.SeedsRequest, create: Create = False
    ) -> None:
        """Gives the session seeds, which reach the kernel before its next request."""
        with service.admit():
            async with sessions.using(request, session, create, needs_kernel=False) as handle:
                offers = await asyncio.to_thread(read_offers, body.seeds)
                if create:
                    await wait(handle.perform(Configure()))
                await wait(handle.perform(OfferSeeds(seeds=offers)))


def read_offers(given: Mapping[str, protocol.SeedOffer]) -> Offers:
    """Returns a request's seeds in the form that `OfferedSeeds` takes."""
    return {
        check_name(name): SeedOffer(each.digest, each.forced, _read_seed(name, each), each.replaces, each.repeated)
        for name, each in given.items()
    }


def _read_seed(name: str, offer: protocol.SeedOffer) -> Seed | None:
    if offer.data is not None and offer.json_text is not None:
        raise OptionError(f"Invalid seed {name!r}: it should have data or json_text, not both")
    if offer.data is not None:
        return Seed(name, unpack_for_kernel(protocol.from_base64(offer.data, f"seed {name!r}")))
    try:
        return None if offer.json_text is None else Seed(name, json.loads(offer.json_text))
    except (ValueError, RecursionError) as error:
        raise OptionError(f"Invalid seed {name!r}: its json_text should be JSON ({error})") from None


def _to_json(name: str, value: object) -> bytes:
    """Encodes in pieces, since a small value whose parts are shared can be huge as JSON."""
    text = bytearray()
    try:
        for piece in json.JSONEncoder(allow_nan=False).iterencode({"value": to_plain(value)}):
            text += piece.encode()
            if len(text) > MAX_JSON_BYTES:
                raise LimitError(f"As JSON, the value of {name!r} is larger than {MAX_JSON_BYTES >> 20} MB.")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise VariableError(f"The value of {name!r} has no JSON form: {error}") from None
    return bytes(text)
