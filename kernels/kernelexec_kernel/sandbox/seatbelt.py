"""Seatbelt, the sandbox of macOS. Of the rules that match an action, the last one decides.

nono is not used here: with the network off it allows the system's name server, after any rule that could deny it.
"""

from __future__ import annotations

import ctypes
import glob
import os
import tempfile
from collections.abc import Iterable
from pathlib import PurePath


def openssl_settings(homebrew: str) -> list[str]:
    """Returns what Homebrew's OpenSSL reads, without its private keys. Node does not start if it is refused these."""
    folders = sorted(glob.glob(os.path.join(glob.escape(homebrew), "etc", "openssl*")))
    return [os.path.join(folder, name) for folder in folders for name in ("openssl.cnf", "cert.pem", "certs")]


NAME_SERVER = "/private/var/run/mDNSResponder"
READABLE = (
    "/System/Library",
    "/System/Cryptexes",
    "/System/Volumes/Preboot/Cryptexes",
    "/Library/Apple",
    "/Library/Developer/CommandLineTools",
    "/Library/Fonts",
    "/Library/Frameworks",
    "/opt/homebrew/Cellar",
    "/opt/homebrew/bin",
    "/opt/homebrew/lib",
    "/opt/homebrew/opt",
    "/opt/homebrew/share",
    "/usr/local/Cellar",
    "/usr/local/opt",
    *openssl_settings("/opt/homebrew"),
    *openssl_settings("/usr/local"),
    "/etc/apache2/mime.types",
    "/etc/ssl",
    "/var/db/dyld",
    "/var/db/timezone",
    "/var/select",
)

_ALWAYS = (
    "(version 1)",
    "(deny default)",
    "(allow process-fork process-exec* process-info-listpids mach-task-name pseudo-tty)",
    "(allow signal process-info* (target self) (target same-sandbox))",
    "(allow sysctl-read system-info system-fsctl ipc-posix-sem* ipc-posix-shm*)",
    '(allow file-read* (literal "/"))',
    '(allow file-read* file-write* file-ioctl (subpath "/dev/fd") (regex #"^/dev/ttys[0-9]+$"))',
    "(allow system-socket (socket-domain AF_UNIX))",
    "(allow mach-lookup mach-per-user-lookup)",
)
# These start programs outside the sandbox, or hand out what the user has copied or keeps in a keychain.
_PRIVATE_SERVICES = "coreservices|lsd|pasteboard|pbs|SecurityServer|secd|securityd|security[.]"
# These look up names or fetch URLs for their clients.
_NETWORK_SERVICES = "dnssd|mDNSResponder|networkd|nsurlsessiond|cfnetwork|trustd|ocspd|nehelper|nesessionmanager"


def profile(grants: Iterable[tuple[str, bool]], temporary: str, *, network: bool) -> str:
    """Returns the rules for a kernel. Each grant is a path, and whether it may be written."""
    rules = list(_ALWAYS)
    above: set[str] = set()
    for given, is_writable in grants:
        for path in dict.fromkeys((given, os.path.realpath(given))):
            actions = "file-read* file-map-executable file-ioctl" + (" file-write*" if is_writable else "")
            rules.append(f"(allow {actions} (subpath {_quote(path)}))")
            above.update(map(str, PurePath(path).parents))
    rules += [f"(allow file-read-metadata (literal {_quote(path)}))" for path in sorted(above)]
    # Seatbelt counts Unix sockets as network, so this allows the session's own, and never the host's.
    own = f"unix-socket (subpath {_quote(os.path.realpath(temporary))})"
    rules += [f"(allow network-bind network-inbound (local {own}))", f"(allow network-outbound (remote {own}))"]
    if network:
        rules += [
            "(allow system-socket)",
            "(allow network-bind network-inbound (local ip))",
            f"(allow network-outbound (remote ip) (literal {_quote(NAME_SERVER)}))",
        ]
    denied = _PRIVATE_SERVICES if network else f"{_PRIVATE_SERVICES}|{_NETWORK_SERVICES}"
    return "\n".join([*rules, f'(deny mach-lookup (global-name-regex #"^com[.]apple[.]({denied})"))'])


def apply(grants: list[tuple[str, bool]], *, network: bool) -> None:
    """Confines this process and its descendants for good."""
    rules = profile(grants, tempfile.gettempdir(), network=network)
    problem = ctypes.c_char_p()
    system = ctypes.CDLL("/usr/lib/libSystem.B.dylib")
    if system.sandbox_init(os.fsencode(rules), ctypes.c_uint64(0), ctypes.byref(problem)):
        raise OSError((problem.value or b"Seatbelt refused the rules").decode(errors="replace"))


def _quote(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'
