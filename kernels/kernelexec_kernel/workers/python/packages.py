"""Added packages: the executor's, which are read-only, and the session's own. Both lie on top of the interpreter."""

from __future__ import annotations

import compileall
import contextlib
import importlib
import json
import os
import re
import site
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers import search_paths
from kernelexec_kernel.workers.python import wheels

# Whether the template has got to these yet is a matter of timing.
_PRELOADED = {"numpy", "pandas", "pyarrow", "matplotlib", "cloudpickle"}
_TESTS = re.compile(r"/site-packages/.*/tests?/")
_OFFLINE_ADVICE = (
    "This sandbox has no network, so pip cannot download packages. The application that runs it can add them "
    'with packages=["name"] or session.install("name"), or allow downloads with network=True.'
)


class SessionPackages:
    def __init__(self, settings: Message) -> None:
        self._prefix = Path(settings["packages"])
        self.library = Path(search_paths.library_of(settings["packages"]))
        self._shared = settings.get("shared_packages")
        if self._shared:  # Even if the host has not filled it yet.
            _add_to_path(search_paths.library_of(self._shared))
        self.handlers = {"list_packages": self._list, "install": self._install}
        self.pip_advice = ""
        """What to add when `pip install` fails."""
        sandbox = settings.get("sandbox")
        if sandbox and not sandbox["network"]:
            self.pip_advice = _OFFLINE_ADVICE
            os.environ.update(PIP_NO_INDEX="1", PIP_RETRIES="0")
        with contextlib.suppress(OSError):  # A cell that spoilt the folder must not keep kernels from starting.
            if sandbox:
                self._receive_pip()
        self.refresh()

    def refresh(self) -> None:
        """Makes what is in the folders importable, here and in child processes."""
        for prefix in filter(None, (self._shared, str(self._prefix))):
            library = search_paths.library_of(prefix)
            if os.path.isdir(library):
                _add_to_path(library)
                search_paths.add_prefix(prefix)
                sys.path_importer_cache.pop(library, None)
                if any(name.endswith(".pth") for name in os.listdir(library)):
                    site.addsitedir(library)

    def _receive_pip(self) -> None:
        """Has every pip install here. It sees the interpreter's packages, and does not try to remove them."""
        # In a folder that is not on PATH, so that `python` stays the kernel's own.
        python = self._prefix / "interpreter" / "python"
        os.environ.update(PIP_PYTHON=str(python), PIP_DISABLE_PIP_VERSION_CHECK="1", PIP_ROOT_USER_ACTION="ignore")
        if os.path.lexists(python):
            return
        self._make_folders()
        real = os.path.realpath(sys.executable)
        (self._prefix / "pyvenv.cfg").write_text(
            f"home = {os.path.dirname(real)}\ninclude-system-site-packages = false\n"
        )
        installed = (entry for entry in sys.path if not (self._shared and entry.startswith(self._shared)))
        (self.library / "interpreter.pth").write_text("\n".join(filter(_can_list, installed)))
        python.parent.mkdir(exist_ok=True)
        python.symlink_to(real)

    def _make_folders(self) -> None:
        self.library.mkdir(parents=True, exist_ok=True)
        (self._prefix / "bin").mkdir(exist_ok=True)

    def _list(self, shell: Any, request: Message) -> Message:
        installed: dict[str, Message] = {}
        for folder in reversed([entry for entry in sys.path if os.path.isabs(entry)]):
            for each in metadata.distributions(path=[folder]):
                fields = each.metadata
                if fields and fields["Name"] and fields["Version"]:
                    is_loaded = fields["Name"] in _PRELOADED or _is_imported(each)
                    installed[fields["Name"]] = {
                        "version": fields["Version"],
                        "requires": fields.get_all("Requires-Dist") or [],
                        "is_fixed": is_loaded and folder != str(self.library),
                    }
        return {"text": json.dumps({"python": "{}.{}.{}".format(*sys.version_info), "installed": installed})}

    def _install(self, shell: Any, request: Message) -> Message:
        self._make_folders()
        added = [wheels.unpack(path, self._prefix, self.library) for path in request["wheels"]]
        stale = ", ".join(each.metadata["Name"] for each in added if _is_imported(each))
        if request.get("compile"):
            compileall.compile_dir(self.library, rx=_TESTS, quiet=2)
        self.refresh()
        importlib.invalidate_caches()
        notice = f"Another version of {stale} is already imported. The new one takes effect after a restart."
        return {"notices": [notice] if stale else []}


def _add_to_path(library: str) -> None:
    if library not in sys.path:
        sys.path.insert(sys.path.index("") + 1 if "" in sys.path else 0, library)


def _can_list(folder: str) -> bool:
    """Under Landlock an editable install's project folder exists but cannot be read, which crashes pip."""
    try:
        os.scandir(folder).close()
    except OSError:
        return False
    return os.path.isabs(folder)


def _is_imported(distribution: metadata.Distribution) -> bool:
    """Goes by files, not top-level names, which several packages may share."""
    paths = (line.partition(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines())
    modules = (path.partition(".")[0] for path in paths if path.endswith((".py", ".so")))
    return any(module.removesuffix("/__init__").replace("/", ".") in sys.modules for module in modules)
