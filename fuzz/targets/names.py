"""Ids in URLs, workspace paths and requirements: only our own errors, and nothing accepted that could mean more."""

import contextlib
import re

from packaging.requirements import Requirement

from fuzz import mutation
from fuzz.targets import Target
from kernelexec.errors import OptionError, PathError
from kernelexec.remote.http import protocol
from kernelexec.requirements import check_requirement
from kernelexec.workspace import names


def check(data: bytes) -> bool:
    text = data.decode(errors="surrogateescape")
    with contextlib.suppress(OptionError):
        protocol.from_segment(text)
    segment = protocol.segment(text[:1000])
    assert re.fullmatch(r"[\w~-]+", segment, re.ASCII) and protocol.from_segment(segment) == text[:1000]
    with contextlib.suppress(OptionError):
        requirement = Requirement(checked := check_requirement(text))
        assert not (requirement.url or requirement.marker or checked.startswith("-") or "/" in checked)
    try:
        parts = names.split(text)
    except PathError:
        return False
    assert not any(part in ("", ".", "..") or "/" in part or "\0" in part for part in parts)
    assert not any(names.unescape(part) in (".", "..") or "/" in names.unescape(part) for part in parts)
    return True


TARGET = Target(
    check,
    lambda: [b"~w6k", b"a/../b/./c\\xff.txt", b"requests[socks] >=2.31, <3"],
    mutation.splicing("/", "..", ".", "\\x2f", "\\xe9", "~", "=", "==", "[", "]", " ", ";", "@", "-", ".whl", "\n"),
)
