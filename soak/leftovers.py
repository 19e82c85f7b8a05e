"""Looks for what should have gone. Each function describes what it finds."""

import asyncio
import inspect
import json
import os
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path

from kernelexec.state.chunks import Chunks, DamageError, digests_of
from kernelexec.state.manifest import Manifest
from kernelexec.state.states import State
from kernelexec.state.store import Store
from kernelexec.state.stored import KEPT
from soak import victims
from soak.violation import require

Finder = Callable[[], list[str] | Awaitable[list[str]]]

_OF_A_SAVED_SESSION = {
    "session.json",
    "lock",
    "written-by-a-sandbox",
    "workspace",
    "packages",
    "journal",
    "home",
    "checkpoints",
    "tmp",
    "chunks",
}


async def require_none(what: str, find: Finder, patience: float) -> None:
    """Processes take a moment to end, and announce it to nobody here."""
    deadline = time.monotonic() + patience
    while found := await answer if inspect.isawaitable(answer := find()) else answer:
        require(time.monotonic() < deadline, f"{what} left over: {', '.join(found[:20])}")
        await asyncio.sleep(0.05)


def processes(host: int, *, but_templates: bool = False) -> list[str]:
    """All that is below this process, which adopts the orphans, but for the host itself."""
    victims.reap_orphans(sparing=host)
    found = victims.below(os.getpid())
    sparing = [each.pid for each in victims.templates(host) if but_templates]
    return [f"{each.name.decode()} ({each.pid})" for each in found if each.pid != host and each.pid not in sparing]


def files(folder: Path, pattern: str = "*") -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.glob(pattern))


def parcels(temporary: Path) -> list[str]:
    """The files and folders in which values have crossed. The other folders beside them are workers' own."""
    found = files(temporary, "*/kernel-*/exchange/*")
    return [each for each in found if (temporary / each).is_file() or Path(each).name.startswith("payload-")]


def saved_files(store: Store, session_ids: Collection[str]) -> list[str]:
    """What a `state_dir` holds beyond the saved form of these sessions."""
    expected = {store.folder(each) for each in session_ids}
    found = []
    for folder in store.path.glob("sessions/*"):
        if folder not in expected:
            found.append(folder.name)
            continue
        names = {*os.listdir(folder), *files(folder, "checkpoints/*.draft")} - _OF_A_SAVED_SESSION
        names |= {f"chunks/{name}" for name in _unused_chunks(folder)}
        found += [f"{folder.name}/{name}" for name in names if not name.startswith(("set-aside-", "before-incomplete"))]
    return found


def _unused_chunks(folder: Path) -> list[str]:
    """Also requires that each state has all of its chunks."""
    chunks, manifest = Chunks(folder / "chunks"), Manifest.read(folder)
    chunks.read_index()
    contents = {f"{name} variables": [part.content] for name, part in (manifest.parts if manifest else {}).items()}
    if (folder / KEPT).exists():
        pieces = re.findall(r"(\w+) (\d+)", (folder / KEPT).read_text())
        contents[KEPT] = [tuple((name, int(size)) for name, size in pieces)]
    owner = ""
    try:
        for record in folder.glob("checkpoints/*.json"):
            document = tuple(map(tuple, json.loads(record.read_bytes())["state"]))
            owner = f"checkpoints/{record.name}"
            contents[owner] = [document, *State.read(chunks, document).contents()]
        for owner in contents:
            chunks.check(sum(contents[owner], ()))
    except DamageError as error:
        require(False, f"{owner}: {error}")
    stored: Counter[str] = Counter()
    for path in chunks.folder.glob("*"):
        is_pack = path.name.startswith("pack-") and not path.suffix
        stored.update(
            [name for name, _ in json.loads(path.read_bytes().partition(b"\n")[0])] if is_pack else [path.name]
        )
    return list(stored - Counter(digests_of(content for each in contents.values() for content in each)))
