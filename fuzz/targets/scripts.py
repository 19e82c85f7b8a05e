"""A script's bytes: only our own errors, cells that stand at their lines, and the markers that Python finds."""

import ast
import io
import re
import tokenize

from fuzz import mutation
from fuzz.targets import Target
from kernelexec.cli import sources
from kernelexec.errors import KernelExecError

_SCRIPT = '''\
import os
# %% [markdown]
# Words
# %% Load
text = """
# %% inside
""" + 'é\\''  # """
#%%

print(f"{text!r}" % ())
'''


def check(data: bytes) -> bool:
    text = re.sub(r"\r\n?", "\n", data.decode(errors="replace"))
    found, lines = sources._parse_script(text, "python").cells, text.split("\n")
    for cell in found:
        assert cell.line and "\n".join(lines[cell.line - 1 :]).startswith(cell.code)
    if (markers := _marker_lines(text)) is not None:
        for cell in found:
            assert cell.line and not markers & set(range(cell.line, cell.line + cell.code.rstrip("\n").count("\n") + 1))
            following = cell.line + cell.code.count("\n")
            assert following in markers or following == len(lines)
    try:
        sources.load(io.BytesIO(data), "The input", "", None)
    except KernelExecError:
        return False
    return True


def _marker_lines(text: str) -> set[int] | None:
    """None unless it is plain Python."""
    try:
        ast.parse(text)
        tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    except (SyntaxError, ValueError, RecursionError, MemoryError, tokenize.TokenError):
        return None
    comments = (token for token in tokens if token.type == tokenize.COMMENT and token.start[1] == 0)
    marker = re.compile(rf"(?!{sources._COMMENTED_MAGIC})#[ \t\xa0]*%%")
    return {token.start[0] for token in comments if marker.match(token.string)}


def seeds() -> list[bytes]:
    encoded = [_SCRIPT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")]
    return [*encoded, f"# coding: latin-1\n{_SCRIPT}".encode("latin-1"), b"!echo it's\r\n# %%\r\n%time 1"]


TARGET = Target(
    check,
    seeds,
    mutation.splicing(
        *("\n# %%\n", '"""', "'''", '"', "'", "\\", "\n", "\r", "#", "(", ")", "\n%", "\n!", "a", "f", "{", "}"),
        *(f"# coding: {name}\n" for name in ("utf-7", "utf-16", "idna", "punycode", "unicode_escape", "undefined")),
    ),
)
