"""Which session a request goes to. Each user has one for each chat, and no request falls back on a shared one."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

from fastapi import Request

from kernelexec.api.handles import SessionHandle
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.workspace import names

USER_HEADER = "X-User-Id"
CHAT_HEADER = "X-Session-Id"
ROOT = "/workspace"
"""Open WebUI wants absolute paths, and is told that a chat's files are here."""

_MAX_ID_CHARS = 200
_TEMPORARY = ("temporary:", "local:")


@dataclass(frozen=True)
class Chat:
    service: Service
    scope: str
    session_id: str

    @classmethod
    def of(cls, service: Service, request: Request) -> Self:
        if service.settings.shared_workspace:
            raise Refusal(400, "All chats would share their files. Start kernelexec without --working-directory.")
        user = _read_id(request, USER_HEADER, "Add kernelexec in Open WebUI's admin settings, not in a user's own.")
        chat = _read_id(request, CHAT_HEADER, "Send a message first, or set the connection's Chat to Per chat.")
        if chat.startswith(_TEMPORARY):
            raise Refusal(
                400, "All of a browser tab's temporary chats have one id, so none can run code. Save the chat."
            )
        return cls(service, request.state.scope, f"open-webui:{quote(user, safe='')}:{quote(chat, safe='')}")

    @property
    def handle(self) -> SessionHandle:
        return self.service.handle(self.scope, self.session_id)

    async def reserve(self) -> None:
        """Comes before a call that may make the session."""
        await self.service.roster.reserve(self.scope, self.session_id)


def in_session(path: str) -> str:
    """Returns a path in the workspace as a relative one, and refuses any other."""
    return "/".join(names.split(path, names.WORKSPACE_PATHS, may_be_directory=True)) or "."


def in_pane(path: str) -> str:
    """Returns a path in the workspace as the file pane has it."""
    return "/".join([ROOT, *names.split(path, names.WORKSPACE_PATHS, may_be_directory=True)])


def _read_id(request: Request, header: str, advice: str) -> str:
    given = request.headers.getlist(header)
    if not any(given):
        raise Refusal(400, f"The request has no {header}, so it has no session. {advice}")
    if len(given) > 1 or len(given[0]) > _MAX_ID_CHARS:
        raise Refusal(400, f"The header {header} should be one id, of up to {_MAX_ID_CHARS} characters.")
    return given[0]
