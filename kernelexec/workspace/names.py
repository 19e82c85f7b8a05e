"""Paths as text: checking those that callers give, and showing those that are on disk."""

import functools
import mimetypes
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from kernelexec.errors import PathError, WorkspaceIsADirectoryError
from kernelexec_kernel.text import quote as quote_name

MAX_PATH_BYTES = 4096
MAX_NAME_BYTES = 255

WORKSPACE_PATHS = ("/workspace", "/mnt/data", "/home/user")
"""The code tools that models know keep the user's files at these paths."""
TEMPORARY_PATHS = ("/tmp", "/var/tmp")
"""A kernel that has its own file system finds its one temporary folder at both."""
ANY_ROOT = ("",)
"""A client checks a path against this, and leaves it to the server to say whether it is in the workspace."""

AnyPath = str | os.PathLike[str]

_LINK = "sandbox:"
_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")

# Missing from Python's own table, or different between its versions.
_MIME_TYPES = {
    ".7z": "application/x-7z-compressed",
    ".arrow": "application/vnd.apache.arrow.file",
    ".bz2": "application/x-bzip2",
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    ".feather": "application/vnd.apache.arrow.file",
    ".flac": "audio/flac",
    ".geojson": "application/geo+json",
    ".gz": "application/gzip",
    ".ipynb": "application/x-ipynb+json",
    ".js": "text/javascript",
    ".jsonl": "application/jsonl",
    ".log": "text/plain",
    ".markdown": "text/markdown",
    ".md": "text/markdown",
    ".mjs": "text/javascript",
    ".ndjson": "application/x-ndjson",
    ".ods": "application/vnd.oasis.opendocument.spreadsheet",
    ".odt": "application/vnd.oasis.opendocument.text",
    ".ogg": "audio/ogg",
    ".parquet": "application/vnd.apache.parquet",
    ".pptx": "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    ".rst": "text/x-rst",
    ".sql": "application/sql",
    ".sqlite": "application/vnd.sqlite3",
    ".tgz": "application/gzip",
    ".toml": "application/toml",
    ".wav": "audio/wav",
    ".webp": "image/webp",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".xml": "application/xml",
    ".xz": "application/x-xz",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
    ".zst": "application/zstd",
}


def as_text(path: AnyPath) -> str:
    """Returns a caller's path as text, and a `sandbox:` link as the path that it stands for."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise PathError(f"The path {quote(path)} is {type(text).__name__}; use a string or a Path.")
    if text.startswith(_LINK + "/"):
        return unquote("/" + text.removeprefix(_LINK).lstrip("/"), errors="surrogateescape")
    return text


def split(path: AnyPath, roots: Iterable[str] = (), *, may_be_directory: bool = False) -> list[str]:
    """Returns the names along a caller's path, with `.` and `..` worked out.

    `roots` are the absolute paths at which cells see the folder. A path or a `sandbox:` link may begin with one.
    """
    text = as_text(path)
    text = next((text[len(root) :].lstrip("/") or "." for root in roots if f"{text}/".startswith(f"{root}/")), text)
    try:
        encoded = os.fsencode(text)
    except UnicodeEncodeError:
        raise PathError(f"The path {quote(path)} has a character that no file name can hold.") from None
    names = posixpath.normpath(text).split("/")
    if not text:
        problem = "is empty"
    elif "\0" in text:
        problem = "has a NUL character"
    elif len(encoded) > MAX_PATH_BYTES:
        problem = f"is longer than {MAX_PATH_BYTES} bytes"
    elif text.startswith("/"):
        problem = "is absolute and outside the workspace; use a path relative to the workspace"
    elif names[0] == "..":
        problem = "leaves the workspace"
    elif posixpath.basename(text) in ("", ".", "..") and not may_be_directory:
        raise WorkspaceIsADirectoryError(f"The path {quote(path)} names a directory, not a file.")
    elif any(len(os.fsencode(unescape(name))) > MAX_NAME_BYTES for name in names):
        problem = f"has a name longer than {MAX_NAME_BYTES} bytes"
    else:
        return [] if names == ["."] else names
    raise PathError(f"The path {quote(path)} {problem}.")


def quote(path: object) -> str:
    """Returns a path for an error message: printable and short."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    text = quote_name(name) if isinstance(name, str) else repr(name)
    return text if len(text) <= 300 else f"{text[:200]}...{text[-50:]}"


def quote_all(paths: Sequence[str], most: int = 20) -> str:
    """Returns the first few paths for a message, and how many more there are."""
    listed = ", ".join(map(quote, paths[:most]))
    return f"{listed} and {len(paths) - most:,} more" if len(paths) > most else listed


def escape(path: str) -> str:
    """Returns a path from the disk as valid Unicode: each byte that is not UTF-8 becomes `\\xNN`."""
    return path.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def unescape(name: str) -> str:
    """Returns the name on disk that `escape` shows in this way."""
    return _ESCAPED_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), name)


def mime_type(path: str) -> str:
    """Returns the type that a file's extension stands for."""
    return _mime_types().get(posixpath.splitext(path)[1].lower(), "application/octet-stream")


@functools.cache
def _mime_types() -> dict[str, str]:
    # Unlike the module's functions, a new MimeTypes holds nothing from /etc/mime.types.
    return mimetypes.MimeTypes().types_map[True] | _MIME_TYPES
