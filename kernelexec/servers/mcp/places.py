"""Which session a call goes to. Over HTTP one token may serve many conversations, so none of them is a default."""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any

from kernelexec.errors import OptionError
from kernelexec.servers.tokens import scoped_session_id

HEADER = "X-Session-Id"
_DEFAULT = "default"
_MAX_CHARS = 200
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


@dataclass(frozen=True)
class SessionChoice:
    session_id: str
    """This is the executor's id for the session."""
    note: str = ""
    """This tells the model of a session that has been made for it."""


def session_id_schema(request: Any) -> dict[str, Any]:
    """Returns the JSON schema of `session_id` for the client that sent an HTTP request, or with None for stdio's."""
    schema = {"type": "string", "minLength": 1, "maxLength": _MAX_CHARS}
    if request is None or request.headers.get(HEADER):
        return schema | {"default": _DEFAULT, "description": "Each id has its own variables, and starts on first use."}
    text = "Leave this out of your first call, whose reply gives the id. Pass that id in every later call."
    return schema | {"description": text}


def find_place(request: Any, name: object) -> SessionChoice:
    """Returns the place of a call whose `session_id` is `name`, which is None if it was left out."""
    if not (name is None or (isinstance(name, str) and 0 < len(name) <= _MAX_CHARS)):
        raise OptionError(f"Invalid session_id: it should be a string of 1 to {_MAX_CHARS} characters")
    if request is None:  # stdio, whose one client started this process
        return SessionChoice(name or _DEFAULT)
    scope = request.user.access_token.client_id
    if conversation := _conversation(request):
        own = conversation if name in (None, _DEFAULT) else json.dumps([conversation, name])
        return SessionChoice(scoped_session_id(scope, own))
    if name is None:
        made = uuid.uuid4().hex
        note = (
            f'This call started a new session. To keep its variables and files, pass session_id="{made}" from now on.'
        )
        return SessionChoice(scoped_session_id(scope, made), note)
    if not _UUID.fullmatch(name):
        raise OptionError(
            f"Another conversation could pick the session_id {name!r} too, so nothing was done. Pass the id that an "
            "earlier reply gave, or leave it out to get one. A program can name its session with a random UUID, or "
            f"in the header {HEADER} (see CHANGELOG.md)"
        )
    return SessionChoice(scoped_session_id(scope, name))


def _conversation(request: Any) -> str:
    given = request.headers.getlist(HEADER)
    # A placeholder that a client has failed to fill in would be the same for everybody.
    if len(given) > 1 or any(len(each) > _MAX_CHARS or "{{" in each or "${" in each for each in given):
        raise OptionError(f"The header {HEADER} should be one conversation's id, of up to {_MAX_CHARS} characters")
    return str(given[0]) if given else ""
