"""Unpacks wheels into a session's folder. It is much quicker than pip, which an interpreter may also lack."""

from __future__ import annotations

import contextlib
import csv
import os
import re
import shlex
import shutil
import sys
import zipfile
from importlib import metadata
from pathlib import Path


def unpack(wheel: str, prefix: Path, library: Path) -> metadata.Distribution:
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
