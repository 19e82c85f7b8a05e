"""What a sandboxed kernel sees of the host's files."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import kernelexec_kernel

# Not all of /usr, nor all of an interpreter's prefix: projects and their secrets live in both.
_IN_A_PREFIX = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include")
_IN_A_SYSTEM_PREFIX = (*_IN_A_PREFIX, "share")
_IN_A_PYTHON_PREFIX = (*_IN_A_PREFIX, "pyvenv.cfg", "etc/fonts", "fonts", "ssl", "share/jupyter", "share/zoneinfo")
# What the system generates for programs' use. The host finds the configuration that packages ship.
_SYSTEM = (
    "/etc/R",
    "/etc/alternatives",
    "/etc/crypto-policies",
    "/etc/debian_version",
    "/etc/fonts",
    "/etc/ghostscript",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/matplotlibrc",
    "/etc/mime.types",
    "/etc/os-release",
    "/etc/papersize",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/protocols",
    "/etc/services",
    "/etc/sgml",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/etc/texmf",
    "/etc/timezone",
    "/etc/xml",
    "/nix/store",
    "/sys/devices/system/cpu",
    "/var/cache/fontconfig",
    "/var/lib/aspell",
    "/var/lib/dictionaries-common",
    "/var/lib/ghostscript",
    "/var/lib/libreoffice",
    "/var/lib/sgml-base",
    "/var/lib/texmf",
    "/var/lib/xml-core",
    "/var/spool/libreoffice",
)
_NAME_RESOLUTION = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/gai.conf")
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")


class Exposure(NamedTuple):
    source: str
    """This is a host path with no link in it."""
    target: str
    writable: bool = False

    def open(self) -> int:
        descriptor = os.open(self.source, os.O_PATH)
        # A cell with a shared working directory could have put a link where the source was.
        if os.readlink(f"/proc/self/fd/{descriptor}") != self.source:
            raise OSError(f"{self.source} has become a link")
        return descriptor


def system(configuration: Iterable[str] = (), *, network: bool) -> list[Exposure]:
    """Returns the interpreter and the system's programs and libraries, read-only and under their usual names."""
    exposed: list[Exposure] = []
    paths = {*_system_paths(), *configuration, *(_NAME_RESOLUTION if network else ())}
    for path in sorted(paths, key=lambda path: path.split("/")):  # Each folder comes just before its contents.
        if not (exposed and is_within(path, exposed[-1].target)) and os.path.exists(path):
            exposed.append(Exposure(os.path.realpath(path), path))
    return exposed


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _system_paths() -> Iterator[str]:
    yield from _SYSTEM
    yield from (f"{prefix}/{name}" for prefix in ("", "/usr", "/usr/local") for name in _IN_A_SYSTEM_PREFIX)
    prefixes = {sys.prefix, sys.base_prefix, *(os.path.dirname(os.path.dirname(each)) for each in _interpreter_links())}
    yield from (os.path.join(prefix, name) for prefix in prefixes for name in _IN_A_PYTHON_PREFIX)
    # Other entries of sys.path are the project folders of editable installs.
    yield from (entry for entry in sys.path if entry.endswith("-packages"))
    yield os.path.dirname(kernelexec_kernel.__file__)


def _interpreter_links() -> Iterator[str]:
    path = sys.executable
    while os.path.islink(path):
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        yield path
    yield os.path.realpath(path)
