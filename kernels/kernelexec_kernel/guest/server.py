"""Answers the request that the host has put in the workspace."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import warnings
from types import SimpleNamespace
from typing import Any

from kernelexec_kernel import values
from kernelexec_kernel.guest import REQUEST
from kernelexec_kernel.guest.cells import GuestCell
from kernelexec_kernel.guest.files import Scan, Workspace
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import library, variables
from kernelexec_kernel.workers.python.changes import Watch


class _GuestServer:
    def __init__(self, namespace: dict[str, Any]) -> None:
        library.load("numpy", "pandas", "polars", "pyarrow", "others")
        namespace.update(exit=sys.exit, quit=sys.exit)  # IPython's would end the kernel.
        namespace.setdefault("__name__", "__main__")
        warnings.filterwarnings("ignore", "To exit: use")
        self._workspace = Workspace()
        self._namespace = namespace
        self._shell = SimpleNamespace(user_ns=namespace, user_ns_hidden=dict(namespace))
        self._cell: tuple[GuestCell, Watch, Scan] | None = None
        self._files_before: Scan = {}

    def serve(self) -> None:
        with open(self._workspace.locate(REQUEST), "rb") as sent:
            request: Any = values.load(sent)
        os.remove(sent.name)
        self._workspace.remove_replies()
        if self._cell and request["action"] != "run":
            self._cell[0].end()
        os.environ.update(request.get("env", {}))
        reply = self._take_values(request) or self._take_files(request) or getattr(self, request["action"])(request)
        with open(self._workspace.locate(request["reply"]), "wb") as file:
            values.dump(_printable(reply), file)

    def rename_reply(self, name: str, new_name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # The interpreter went down before it had replied.
            os.rename(self._workspace.locate(name), self._workspace.locate(new_name))

    def store(self, request: Message) -> Message:
        """Serves a request that only brings values or files."""
        return {}

    def prepare(self, request: Message) -> Message:
        cell = GuestCell(request["cell"], self._namespace, self._workspace)
        self._cell = cell, Watch(self._shell, request["cell"]["code"]), self._workspace.scan()
        if request["in_ipython"]:
            cell.follow(sys.modules["IPython"].get_ipython())
        return {}

    def run(self, request: Message) -> Message:
        assert self._cell is not None
        self._cell[0].run()
        return self.report(request)

    def report(self, request: Message) -> Message:
        assert self._cell is not None
        cell, watch, before = self._cell
        changed = watch.report(cell.statements_run)
        files, notices = self._workspace.changes(before, **request["limits"])
        return {**cell.outcome, **changed, "files": files, "notices": [*changed.get("notices", ()), *notices]}

    def watch_files(self, request: Message) -> Message:
        """Notes the files as they are before a cell in another language."""
        self._files_before = self._workspace.scan()
        return {}

    def report_files(self, request: Message) -> Message:
        files, notices = self._workspace.changes(self._files_before, **request["limits"])
        return {"files": files, "notices": notices}

    def get_variable(self, request: Message) -> Message:
        if request["name"] not in self._namespace:
            return {"missing": True}
        file = io.BytesIO()
        try:
            values.dump(self._namespace[request["name"]], file)
        except values.EncodeError as error:
            return {"refusal": str(error)}
        return {"content": file.getvalue() if file.tell() <= request["most"] else None}

    def variables(self, request: Message) -> Message:
        return variables.list_variables(self._shell, request)

    def read_file(self, request: Message) -> Message:
        try:
            return {"content": self._workspace.read(request["path"], request["most"])}
        except (FileNotFoundError, NotADirectoryError):
            return {"missing": True}
        except OSError as error:
            return {"refusal": error.strerror}

    def list_files(self, request: Message) -> Message:
        found = self._workspace.scan(most=None)
        return {"files": [{"path": path, "size": status[0]} for path, status in sorted(found.items())]}

    def _take_values(self, request: Message) -> Message:
        for name, packed in request.get("values", ()):
            try:
                self._namespace[name] = values.load(io.BytesIO(packed), allow_pickle=True)
            except values.DecodeError as error:
                return {"refusal": str(error), "refused_value": name}
        return {}

    def _take_files(self, request: Message) -> Message:
        for path, content in request.get("files", {}).items():
            try:
                self._workspace.write(path, content)
            except OSError as error:
                return {"refusal": error.strerror, "refused_file": path}
        return {}


def _printable(value: Any) -> Any:
    """Returns a value with no lone surrogates in its text."""
    if isinstance(value, dict):
        return {key: _printable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_printable(each) for each in value]
    return value.encode("utf-8", "backslashreplace").decode() if isinstance(value, str) else value


_guest: _GuestServer | None = None


def serve(namespace: dict[str, Any]) -> None:
    global _guest
    _guest = _guest or _GuestServer(namespace)
    _guest.serve()


def offer_reply_again(name: str, new_name: str) -> None:
    """Makes a reply the only new file, since a vendor returns only so many."""
    if _guest:
        _guest.rename_reply(name, new_name)
