"""The front's requests in the standard Jupyter protocol, which a kernel of any language understands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from kernelexec_kernel.text import clean, shorten
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.requests import failure

_LONGEST_ERROR = 10_000
_LONGEST_HELP = 2**20


class Ask(Protocol):
    def __call__(self, kind: str, content: Message, metadata: Message | None = None) -> Message:
        """Sends a Jupyter request, passes on its output, and returns the content of its reply."""


class Dialect:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._handlers: dict[str, Callable[[Message], Message]] = {
            "start": lambda request: {},
            "execute": self._execute,
            "complete": self._complete,
            "inspect": self._inspect,
        }

    def answer(self, request: Message) -> Message:
        return self._handlers.get(request["type"], self._other)(request)

    def _other(self, request: Message) -> Message:
        return {"refusal": f"this kernel does not support {request['type']}"}

    def _execute(self, request: Message) -> Message:
        if request["env"]:
            reason = "this kernel cannot take environment variables for one call, so set them on the executor"
            return {"refusal": reason, **failure("UnsupportedError", reason)}
        return outcome(self._run(request["code"]))

    def _run(self, code: str, metadata: Message | None = None, *, silent: bool = False) -> Message:
        options = {"silent": silent, "store_history": not silent, "allow_stdin": False, "stop_on_error": False}
        return self._ask("execute_request", {"code": code, "user_expressions": {}, **options}, metadata)

    def _complete(self, request: Message) -> Message:
        reply = self._ask("complete_request", {"code": request["code"], "cursor_pos": request["cursor"]})
        return {"matches": reply.get("matches") or [], "start": reply.get("cursor_start", request["cursor"])}

    def _inspect(self, request: Message) -> Message:
        content = {"code": request["code"], "cursor_pos": request["cursor"], "detail_level": request["detail"]}
        text = (self._ask("inspect_request", content).get("data") or {}).get("text/plain")
        return {"text": shorten(clean(text), _LONGEST_HELP)} if text else {"missing": True}


def outcome(reply: Message) -> Message:
    """Returns the `exit_code` and `error` for a Jupyter reply; nothing for a success."""
    if reply.get("status") == "ok":
        return {}
    name, value = reply.get("ename") or "Aborted", reply.get("evalue", "the kernel did not finish the request")
    texts = (str(name), str(value), "\n".join(map(str, reply.get("traceback") or [])))
    name, value, traceback = (shorten(clean(text), _LONGEST_ERROR) for text in texts)
    return failure(name, value, traceback)
