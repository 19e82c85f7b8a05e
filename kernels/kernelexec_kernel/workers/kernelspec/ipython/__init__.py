"""What the bridge adds for ipykernel. `extension` is the part that runs inside the kernel."""

from __future__ import annotations

import json
import os

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.kernelspec.dialect import Ask, Dialect, outcome

KEY = "kernelexec"
"""This is where our own data goes in a request's metadata and in a reply's content."""
REQUEST, REPLY = "kernelexec_request", "kernelexec_reply"
LOADER_VARIABLE = "KERNELEXEC_LOADER"

_LOAD = f"__import__('runpy').run_path(__import__('os').environ.pop({LOADER_VARIABLE!r}), run_name='__main__')"
_CONFIG = {
    # ipykernel's own capture is late, splits characters, and echoes what the front reads anyway.
    "IPKernelApp": {"capture_fd_output": False},
    "HistoryManager": {"enabled": False},
    "InteractiveShell": {"colors": "nocolor"},
    "Completer": {"use_jedi": False},
}


class ExtensionError(Exception):
    """The kernel could not load the extension."""


def configure(folder: str) -> dict[str, str]:
    """Writes a private profile, and returns the environment that selects it. Other kernels ignore both.

    Unlike arguments, this also reaches an ipykernel that its kernelspec starts through a script.
    """
    home = os.path.join(folder, "ipython")
    os.makedirs(os.path.join(home, "profile_default"))
    with open(os.path.join(home, "profile_default", "ipython_kernel_config.json"), "w") as file:
        json.dump(_CONFIG, file)
    loader = os.path.join(os.path.dirname(os.path.abspath(__file__)), "loader.py")
    return {"IPYTHONDIR": home, LOADER_VARIABLE: loader, "PYDEVD_DISABLE_FILE_VALIDATION": "1"}


class IPythonDialect(Dialect):
    def __init__(self, ask: Ask) -> None:
        super().__init__(ask)
        if failed := outcome(self._run(_LOAD, silent=True)):
            raise ExtensionError(f"The kernel could not load kernelexec's extension:\n{failed['error']['traceback']}")

    def _execute(self, request: Message) -> Message:
        call = {name: request[name] for name in ("env", "number", "table_rows")}
        return _own_answer(self._run(request["code"], {KEY: call}))

    def _other(self, request: Message) -> Message:
        return _own_answer(self._ask(REQUEST, request))


def _own_answer(reply: Message) -> Message:
    answer: Message = reply[KEY] if KEY in reply else outcome(reply)
    return answer
