"""Added packages: the executor's, which are read-only, and the session's own. Both lie on top of the interpreter."""

from __future__ import annotations

import compileall
import contextlib
import csv
import importlib
import os
import re
import shlex
import shutil
import site
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

from kernelexec_kernel import own_json
from kernelexec_kernel.installed import PRELOADED
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers import search_paths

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
        """This is added to the output when `pip install` fails."""
        sandbox = settings.get("sandbox")
        if sandbox and not (sandbox["network"] or sandbox.get("gateway")):
            self.pip_advice = _OFFLINE_ADVICE
            os.environ.update(PIP_NO_INDEX="1", PIP_RETRIES="0")
        elif sandbox and not (sandbox["network"] or sandbox["gateway"]["has_pypi"]):
            os.environ.setdefault("PIP_RETRIES", "1")  # Or pip asks a refused host for twelve seconds.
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
                    # Whether the template has got to a library yet is a matter of timing.
                    is_loaded = fields["Name"] in PRELOADED or _is_imported(each)
                    installed[fields["Name"]] = {
                        "version": fields["Version"],
                        "requires": fields.get_all("Requires-Dist") or [],
                        "is_fixed": is_loaded and folder != str(self.library),
                    }
        return {"text": own_json.dumps({"python": "{}.{}.{}".format(*sys.version_info), "installed": installed})}

    def _install(self, shell: Any, request: Message) -> Message:
        self._make_folders()
        added = [_unpack_wheels(path, self._prefix, self.library) for path in request["wheels"]]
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
    """Tells whether a folder can be read. Under Landlock an editable install's project cannot, which crashes pip."""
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


def _unpack_wheels(wheel: str, prefix: Path, library: Path) -> metadata.Distribution:
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        targets = {name: _place(name, prefix, library) for name in names}
        (info,) = {top for top in (name.partition("/")[0] for name in names) if top.endswith(".dist-info")}
        _remove(info.partition("-")[0], prefix, library)
        try:
            for name, target in targets.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)  # A library that is loaded must not change in place.
                with archive.open(name) as source, target.open("wb") as file:
                    if target.parent == prefix / "bin" and source.peek(8).startswith(b"#!python"):  # type: ignore[attr-defined]
                        source.readline()
                        file.write(_shebang().encode())
                    shutil.copyfileobj(source, file)
                if target.parent == prefix / "bin" or archive.getinfo(name).external_attr >> 16 & 0o111:
                    target.chmod(0o755)
        except BaseException:
            shutil.rmtree(library / info, ignore_errors=True)  # Or half of it would count as installed.
            raise
    installed = metadata.Distribution.at(library / info)
    scripts = [_write_script(each, prefix) for each in installed.entry_points if each.group == "console_scripts"]
    with (library / info / "RECORD").open("w", newline="", encoding="utf-8") as record:
        csv.writer(record).writerows((os.path.relpath(each, library), "", "") for each in (*targets.values(), *scripts))
    return installed


def _place(name: str, prefix: Path, library: Path) -> Path:
    if name.startswith("/") or ".." in name.split("/"):
        raise ValueError(f"a wheel holds the path {name!r}, which leaves its folder")
    top, *rest = name.split("/")
    if not top.endswith(".data") or len(rest) < 2:
        return library / name
    folders = {"purelib": library, "platlib": library, "scripts": prefix / "bin", "headers": prefix / "include"}
    return folders.get(rest[0], prefix).joinpath(*rest[1:])


def _remove(name: str, prefix: Path, library: Path) -> None:
    for old in list(metadata.distributions(name=name, path=[str(library)])):
        for file in old.files or ():
            path = Path(os.path.normpath(library / file))
            if path.is_relative_to(prefix):
                path.unlink(missing_ok=True)
                shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
                with contextlib.suppress(OSError):
                    for folder in path.parents:
                        if library not in folder.parents:
                            break
                        folder.rmdir()


def _shebang() -> str:
    # The system reads no quotes in a shebang, so the shell starts Python, to which these lines are a string.
    return f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} \"$0\" \"$@\"\n' '''\n"


def _write_script(entry: metadata.EntryPoint, prefix: Path) -> Path:
    if not re.fullmatch(r"\w[\w.+-]*", entry.name):
        raise ValueError(f"a wheel names the command {entry.name!r}, which is not a file name")
    path = prefix / "bin" / entry.name
    path.unlink(missing_ok=True)
    body = f"import sys\nfrom {entry.module} import {entry.attr.partition('.')[0]}\nsys.exit({entry.attr}())\n"
    path.write_text(_shebang() + body, encoding="utf-8")
    path.chmod(0o755)
    return path
