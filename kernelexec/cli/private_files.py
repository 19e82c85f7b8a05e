"""Which of a folder's files the code does not get unless the user names that folder."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_PRIVATE = re.compile(
    r"\..*|.*\.(env|git|pem|key|p12|pfx|ppk|kdbx|tfstate|tfvars)|id_(rsa|dsa|ecdsa|ed25519)(_.*)?"
    r"|(credentials|secrets?)\.(json|toml|ya?ml)",
    re.IGNORECASE | re.DOTALL,
)
# Programs keep their settings and cookies in these.
_PRIVATE_AT_HOME = ("Library", "snap")

PathNames = tuple[str, ...]
"""These are the names along a relative path."""


def has_private_files(folder: Path) -> bool:
    return any(_PRIVATE.fullmatch(name) for _, folders, files in os.walk(folder) for name in (*folders, *files))


class PrivateFiles:
    """One folder's hidden files and keys, what those link to, and some `others`, with all that is beneath them."""

    def __init__(self, folder: Path, others: Iterable[Path]) -> None:
        self._folder = folder
        self._paths: set[str] = set()
        for path in (*others, *(Path.home() / each for each in _PRIVATE_AT_HOME)):
            self._add(path)

    def __contains__(self, names: PathNames) -> bool:
        paths = ("/".join(names[: depth + 1]).casefold() for depth in range(len(names)))
        return any(map(_PRIVATE.fullmatch, names)) or not self._paths.isdisjoint(paths)

    def find_the_rest(self) -> Iterator[PathNames]:
        """Yields the folder's other entries. Check each again at the end, since a later link may lead to it."""
        for parent, folders, files in os.walk(self._folder):
            above = Path(parent).relative_to(self._folder).parts
            for name in (*folders, *files):
                if (*above, name) not in self:
                    yield (*above, name)
                elif _PRIVATE.fullmatch(name):  # It may be a link to a plain name, as dotfile managers make.
                    self._add(Path(os.path.realpath(os.path.join(parent, name))))
            folders[:] = [name for name in folders if (*above, name) not in self]

    def _add(self, path: Path) -> None:
        if self._folder in path.parents:
            self._paths.add("/".join(path.relative_to(self._folder).parts).casefold())
