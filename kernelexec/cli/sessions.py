"""`kernelexec sessions`: lists and deletes saved sessions."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kernelexec.cli import exit_codes, flags
from kernelexec.errors import StateError
from kernelexec.platforms.exposure import original_of
from kernelexec.state.chunks import Chunks
from kernelexec.state.manifest import RECOVERY_ADVICE, Manifest
from kernelexec.state.saved import SavedSession

_COLUMNS = {"session_id": "SESSION", "status": "STATUS", "execution_count": "CELLS", "last_used": "LAST USED"}


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "list or delete saved sessions"
    parser = add_parser("sessions", help=summary, description=f"{summary.capitalize()}. With no action, lists them.")
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    listing = actions.add_parser("list", help="list saved sessions, the last used first")
    deleting = actions.add_parser("delete", help="delete sessions, with the workspaces that were made for them")
    deleting.add_argument("ids", nargs="+", metavar="ID", help="a session's id, or a damaged one's name as listed")
    for each in (parser, listing):
        each.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the list as JSON")
    for each in (parser, listing, deleting):
        flags.add_state_dir_flag(each)
    parser.set_defaults(handler=_list)
    deleting.set_defaults(handler=_delete)


def _list(arguments: argparse.Namespace) -> int:
    store = flags.open_store(arguments)
    rows = [_describe(folder, found) for folder, found in store.survey().items()]
    rows.sort(key=lambda row: row["last_used"] or "", reverse=True)
    if "json" in arguments:
        print(json.dumps(rows))
    elif rows:
        _print_table(rows)
    else:
        print(f"There are no saved sessions in {store.path}.", file=sys.stderr)
    return 0


def _describe(folder: Path, found: Manifest | StateError) -> dict[str, Any]:
    if isinstance(found, StateError):
        unknown = dict.fromkeys(("session_id", "execution_count", "last_used", "expires", "working_directory"))
        problem = str(found).removesuffix(RECOVERY_ADVICE).strip()
        return unknown | {"status": "damaged", "folder": str(folder), "problem": problem}
    problem = _damage(folder, found)
    return {
        "session_id": found.session_id,
        "execution_count": found.execution_count,
        "last_used": datetime.fromtimestamp(found.last_used, UTC).isoformat(timespec="seconds"),
        "expires": datetime.fromtimestamp(found.expires, UTC).isoformat(timespec="seconds"),
        "working_directory": found.working_directory and str(original_of(Path(found.working_directory))),
        "status": "damaged" if problem else "expired" if found.expires < time.time() else "saved",
        "folder": str(folder),
        "problem": problem or None,
    }


def _damage(folder: Path, manifest: Manifest) -> str:
    """Returns what is missing of a session's variables, without reading them."""
    chunks = Chunks(folder / "chunks")
    with contextlib.suppress(OSError):
        chunks.read_index()
    # A session in use may have replaced them since its manifest was read.
    if all(chunks.has(part.content) for part in manifest.parts.values()) or flags.read_manifest(folder) != manifest:
        return ""
    return f"The saved session is damaged: a chunk in {chunks.folder} is missing."


def _print_table(rows: list[dict[str, Any]]) -> None:
    lines = [list(_COLUMNS.values())]
    for row in rows:
        name = Path(row["folder"]).name if row["session_id"] is None else row["session_id"]
        shown = name if name and name.isprintable() and name == name.strip() else repr(name)
        lines.append([shown, *("-" if row[key] is None else str(row[key]) for key in list(_COLUMNS)[1:])])
    widths = [min(max(map(len, column)), 64) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())
    for problem in filter(None, (row["problem"] for row in rows)):
        print(f"kernelexec: {problem}", file=sys.stderr)


def _delete(arguments: argparse.Namespace) -> int:
    store = flags.open_store(arguments)
    folders = {folder.name: folder for folder in store.survey()}
    exit_code = 0
    for name in dict.fromkeys(arguments.ids):
        try:
            if store.delete(name):
                continue
            if name not in folders:
                raise StateError(f"There is no session {name!r} in {store.path}")
            SavedSession(folders[name], name).delete()
        except StateError as error:
            print(f"kernelexec: {error}", file=sys.stderr)
            exit_code = exit_codes.CANNOT_RUN
    return exit_code
