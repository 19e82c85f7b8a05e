"""The host's side of `kernelexec_kernel.guest`: the upload, the requests, and the checks on its replies."""

import functools
import io
import re
import secrets
import zipfile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

import kernelexec_kernel
from kernelexec.background import offload
from kernelexec.errors import KernelError, LimitError
from kernelexec.kernel.replies import CellReply, LookupReply, VariablesReply
from kernelexec.remote.vendors.sandbox import REQUEST_SECONDS, Driver, Response, VendorSandbox
from kernelexec_kernel import values
from kernelexec_kernel.guest import ARCHIVE, PACKAGE, PREFIX, REQUEST
from kernelexec_kernel.text import clean, shorten

_LOAD = f"__import__('runpy').run_path({ARCHIVE!r}, run_name='__main__')\n"
_SERVER = f"__import__('importlib').import_module('{PACKAGE}.guest.server')"
_SERVE = f"{_SERVER}.serve(globals())"
_OWN_IMPORT = re.compile(r"^( *from )kernelexec_kernel\b", re.MULTILINE)
_MODULES = (
    *("*.py", "guest/*.py", "platforms/**/*.py", "values/*.py", "workers/*.py", "workers/python/*.py"),
    # These describe variables, and import the last two.
    *("libraries/*.py", "libraries/numpy/*.py", "libraries/pandas/*.py", "libraries/polars/*.py"),
    *("workers/python/compat/*.py", "workers/python/saving/**/*.py", "workers/python/tracing/*.py"),
)


class GuestFile(BaseModel):
    path: str
    change: Literal["created", "modified", "deleted"] = "created"
    size: int = 0
    content: bytes | None = None


class GuestReply(CellReply, LookupReply, VariablesReply):
    seconds: FiniteFloat = 0
    timed_out: bool = False
    value: str | None = None
    truncated: bool = False
    figures: Annotated[list[bytes], Field(fail_fast=True)] = Field(default_factory=list)
    files: Annotated[list[GuestFile], Field(fail_fast=True)] = Field(default_factory=list)
    content: bytes | None = None
    """This is None for a file that is past the size limit."""
    refused_value: str | None = None
    refused_file: str | None = None


class NoReplyError(KernelError):
    """The interpreter died, or was restarted and no longer has the guest."""

    def __init__(self, vendor: str, response: Response) -> None:
        super().__init__(f"The {vendor} sandbox gave no reply: {shorten(clean(response.stderr), 2000)}")
        self.response = response


class Guest:
    def __init__(self, driver: Driver, sandbox: VendorSandbox) -> None:
        self.sandbox = sandbox
        self.is_loaded = False
        self._driver = driver

    async def ask(self, request: dict[str, Any], seconds: float = REQUEST_SECONDS) -> tuple[GuestReply, Response]:
        vendor, most = self._driver.vendor, self._driver.max_transfer
        # Vertex AI returns a file only if it is new.
        wanted = PREFIX + secrets.token_hex(8)
        uploads = {REQUEST: await offload(_pack, request | {"reply": wanted})}
        if not self.is_loaded:
            uploads[ARCHIVE] = await offload(_archive)
        if (size := sum(map(len, uploads.values()))) > most:
            raise LimitError(f"The call's files and values have {size:,} bytes; the limit on {vendor} is {most:,}.")
        response = await self.sandbox.exchange(_SERVE if self.is_loaded else _LOAD + _SERVE, uploads, wanted, seconds)
        content = response.files.pop(wanted, None)
        if content is None and response.files:  # The cell's own files may have crowded it out.
            again = PREFIX + secrets.token_hex(8)
            code = f"{_SERVER}.offer_reply_again({wanted!r}, {again!r})"
            content = (await self.sandbox.exchange(code, {}, again, REQUEST_SECONDS)).files.get(again)
        self.is_loaded = content is not None
        if content is None:
            raise NoReplyError(vendor, response)
        try:
            return GuestReply.model_validate(await offload(values.load, io.BytesIO(content))), response
        except (values.DecodeError, ValidationError) as error:
            raise KernelError(f"The {vendor} sandbox gave a malformed reply") from error


def _pack(request: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    values.dump(request, file)
    return file.getvalue()


@functools.cache
def _archive() -> bytes:
    """Returns the guest and what it imports, as a package of another name."""
    root, file = Path(kernelexec_kernel.__file__).parent, io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as opened:
        opened.writestr("__main__.py", (root / "guest" / "loader.py").read_bytes())
        for path in sorted(path for pattern in _MODULES for path in root.glob(pattern)):
            source = _OWN_IMPORT.sub(rf"\1{PACKAGE}", path.read_text("utf-8"))
            opened.writestr(f"{PACKAGE}/{path.relative_to(root).as_posix()}", source)
    return file.getvalue()
