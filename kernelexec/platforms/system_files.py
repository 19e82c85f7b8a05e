"""Finds the files in /etc that installed programs need and that cannot hold a secret.

Being readable by everyone is no sign of that: /etc/pip.conf and /etc/environment often hold tokens. So a file is chosen
only if it still has the content that its Debian or Ubuntu package gave it, which is public.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

DPKG_STATUS = Path("/var/lib/dpkg/status")
UCF_CHECKSUMS = Path("/var/lib/ucf/hashfile")

# These serve the machine, not a program that a cell would call. Each file left out shortens a kernel's start.
_SYSTEM_SECTION = re.compile(r"^Section: (?:\w+/)?(?:admin|database|httpd|kernel|mail|net|x11)$", re.MULTILINE)
_SYSTEM_FOLDER = re.compile(
    r"/etc/(?:X11|apparmor\.d|apt|containers|cron\.\w+|default|dpkg|init\.d|pam\.d|skel|systemd|xdg/autostart)/"
)
# Administrators often edit these. They hold rules and no credentials, and their programs need them.
_OFTEN_EDITED = re.compile(r"/etc/java[^/]*/security/java\.(?:security|policy)|/etc/ImageMagick[^/]*/policy\.xml")
_CONFIGURATION_FILE = re.compile(r"^ (/.+) ([0-9a-f]{32})$", re.MULTILINE)


def public_configuration() -> list[str]:
    """Returns the paths of the configuration files that are as their packages installed them, or harmless."""
    try:
        checksums = _packaged_checksums(DPKG_STATUS, DPKG_STATUS.stat().st_mtime_ns)
    except OSError:
        return []
    found = []
    for path, checksum in checksums.items():
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            is_public = stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IROTH
            version = (status.st_ino, status.st_ctime_ns)
            if is_public and (_OFTEN_EDITED.fullmatch(path) or _checksum(path, *version) == checksum):
                found.append(path)
    return found


@functools.lru_cache(maxsize=1)
def _packaged_checksums(status: Path, modified: int) -> dict[str, str]:
    return {path: checksum for path, checksum in _read_records(status) if not _SYSTEM_FOLDER.match(path)}


def _read_records(status: Path) -> Iterator[tuple[str, str]]:
    packages = status.read_text(errors="replace").split("\n\n")
    wanted = [each for each in packages if "\nConffiles:" in each and not _SYSTEM_SECTION.search(each)]
    shipped = [record for each in wanted for record in _CONFIGURATION_FILE.findall(each)]
    yield from shipped
    # ucf also records files that a package fills in with the machine's own passwords. So its record counts only
    # if the same content is among the package's templates, as LibreOffice's is.
    with contextlib.suppress(OSError):
        for line in UCF_CHECKSUMS.read_text(errors="replace").splitlines():
            checksum, _, path = line.partition("  ")
            if _has_template(Path(path), checksum):
                yield path, checksum


def _has_template(path: Path, checksum: str) -> bool:
    program = path.parts[2] if len(path.parts) > 3 else None
    folders = [Path(prefix, program) for prefix in ("/usr/lib", "/usr/share")] if program else []
    patterns = (path.name, f"*/{path.name}", f"*/*/{path.name}", f"*/*/*/{path.name}")
    copies = (copy for folder in folders for pattern in patterns for copy in folder.glob(pattern))
    return any(copy.resolve().is_relative_to("/usr") and _checksum(str(copy)) == checksum for copy in copies)


@functools.lru_cache(maxsize=4096)
def _checksum(path: str, *version: int) -> str:
    """Returns a file's MD5. `version` changes whenever the file does, so that the cache is never out of date."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
