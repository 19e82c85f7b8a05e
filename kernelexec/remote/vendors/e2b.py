"""E2B's code interpreter."""

import asyncio
import contextlib
import importlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from kernelexec.errors import OptionError
from kernelexec.extras import requiring
from kernelexec.kernel import messages
from kernelexec.kernel.languages import PYTHON
from kernelexec.models import ErrorInfo
from kernelexec.options import Arguments, Seconds
from kernelexec.remote.service import Service
from kernelexec.remote.vendors.sandbox import (
    REQUEST_SECONDS,
    Driver,
    IPythonSandbox,
    OnOutput,
    Response,
    SandboxGoneError,
    VendorOptions,
    failure,
    in_thread,
)
from kernelexec.remote.vendors.session import VendorPool

_VENDOR = "E2B"
_PROBE_SECONDS = 1.0
_FORMATS = {
    "text": "text/plain",
    "html": "text/html",
    "markdown": "text/markdown",
    "svg": "image/svg+xml",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "pdf": "application/pdf",
    "latex": "text/latex",
    "json": "application/json",
    "javascript": "application/javascript",
}
_CHART_TYPES = {"box_and_whisker": "box", "superchart": "subplots"}
_ELEMENTS = {"bar": "bars", "pie": "slices", "box": "boxes"}


class E2BOptions(VendorOptions):
    ttl: Seconds = 1800


class _E2BAccount(Arguments):
    api_key: str | None
    api_url: str | None
    sandbox_url: str | None


class E2BService(Service):
    _options = E2BOptions

    def __init__(self, api_key: str | None, api_url: str | None, sandbox_url: str | None) -> None:
        given = _E2BAccount.check(api_key=api_key, api_url=api_url, sandbox_url=sandbox_url).model_dump()
        found = {name: (value or os.environ.get(f"E2B_{name.upper()}", "")).strip() for name, value in given.items()}
        if not found["api_key"]:
            raise OptionError("E2B needs an API key: pass api_key, or set E2B_API_KEY")
        if bool(found["api_url"]) != bool(found["sandbox_url"]):
            raise OptionError(
                "Give both api_url and sandbox_url (E2B_API_URL and E2B_SANDBOX_URL), or neither: "
                "the one that is left out would be E2B's own"
            )
        with requiring("e2b", "e2b-code-interpreter"):
            sdk = importlib.import_module("e2b_code_interpreter")

        self._sdk = sdk
        self._account = {name: value for name, value in found.items() if value}

    def _open_pool(self, options: Arguments) -> VendorPool:
        assert isinstance(options, E2BOptions)
        return VendorPool(_E2BDriver(self._sdk, self._account, options.ttl), options)


class _E2BDriver(Driver):
    vendor = _VENDOR
    max_transfer = 1 << 30

    def __init__(self, sdk: Any, account: dict[str, str], ttl: float) -> None:
        self.ttl = ttl
        self.sdk = sdk
        self.account = {**account, "request_timeout": REQUEST_SECONDS}

    async def create(self, language: str = PYTHON) -> IPythonSandbox:
        with _explained("create a sandbox"):
            sandbox = await self.sdk.AsyncSandbox.create(timeout=math.ceil(self.ttl), **self.account)
        return _E2BSandbox(self, sandbox)


class _E2BSandbox(IPythonSandbox):
    def __init__(self, driver: _E2BDriver, sandbox: Any) -> None:
        self.name = sandbox.sandbox_id
        self._driver, self._sandbox = driver, sandbox

    async def exchange(self, code: str, uploads: Mapping[str, bytes], wanted: str, seconds: float) -> Response:
        from e2b.exceptions import FileNotFoundException

        with _explained("run code"):
            for name, content in uploads.items():
                await self._sandbox.files.write(name, content)
            error = (await self._sandbox.run_code(code, timeout=seconds)).error
            if error:
                return Response(stderr=f"{error.name}: {error.value}")
            try:
                return Response(files={wanted: bytes(await self._sandbox.files.read(wanted, format="bytes"))})
            except FileNotFoundException as missing:
                return Response(stderr=str(missing))

    async def run_cell(
        self, code: str, on_output: OnOutput, language: str = PYTHON, env: Mapping[str, str] | None = None
    ) -> ErrorInfo | None:
        from e2b.exceptions import SandboxNotRunningException, TimeoutException

        def printer(name: Any) -> Callable[[Any], None]:
            return lambda text: on_output(messages.Stream(type="stream", name=name, text=text.line, omitted=0, tail=""))

        with _explained("run the cell"):
            try:
                execution = await self._sandbox.run_code(
                    code,
                    language=None if language == PYTHON else language,
                    envs=env,
                    on_stdout=printer("stdout"),
                    on_stderr=printer("stderr"),
                    on_result=lambda result: on_output(_to_display(result)),
                    timeout=0,
                )
            except TimeoutException as error:  # This is also how the client reports a sandbox that was killed.
                if await self._sandbox.is_running():
                    raise
                raise SandboxNotRunningException(str(error)) from error
        failed = execution.error
        return ErrorInfo(name=failed.name, value=failed.value, traceback=failed.traceback) if failed else None

    async def wait_until_idle(self, language: str = PYTHON) -> None:
        probe = {"code": "pass"} if language == PYTHON else {"code": "void 0", "language": language}
        # The kernel aborts a request that was queued behind a failed cell, and E2B's server never ends its stream.
        for attempt in itertools.count(1):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(attempt * _PROBE_SECONDS):
                    with _explained("interrupt the cell"):
                        if not (await self._sandbox.run_code(**probe, timeout=0)).error:
                            return
                    await asyncio.sleep(_PROBE_SECONDS)

    async def keep_alive(self, busy_seconds: float) -> None:
        with _explained("renew the sandbox"):
            await self._sandbox.set_timeout(math.ceil(self._driver.ttl + busy_seconds))

    async def delete(self) -> None:
        # The async client needs threads, which cannot be started at exit.
        with _explained("delete it"):
            await in_thread(lambda: self._driver.sdk.Sandbox.kill(self.name, **self._driver.account))


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    from e2b.exceptions import NotFoundException, SandboxNotRunningException

    try:
        yield
    except (NotFoundException, SandboxNotRunningException) as error:
        raise SandboxGoneError(str(failure(_VENDOR, action, error))) from error
    except Exception as error:
        raise failure(_VENDOR, action, error) from error


def _to_display(result: Any) -> messages.Shown:
    data = {kind: value for name, kind in _FORMATS.items() if (value := getattr(result, name)) is not None}
    data |= result.extra if isinstance(result.extra, dict) else {}
    is_result = bool(result.is_main_result)
    try:
        shown = messages.Shown(type="display", data=data, is_result=is_result)
    except ValidationError:
        return messages.Shown(type="display", data={"text/plain": str(result.text)}, is_result=is_result, dropped=["*"])
    if result.chart:
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):
            return shown.model_copy(update={"metadata": {"kernelexec": {"chart": _chart(result.chart.to_dict())}}})
    return shown


def _chart(given: dict[str, Any]) -> dict[str, Any]:
    kind, elements = _CHART_TYPES.get(given["type"], given["type"]), given["elements"]
    chart = {"type": kind, "title": given["title"]}
    for axis in "xy":
        if f"{axis}_label" in given:
            parts = {part: given.get(f"{axis}_{part}") for part in ("label", "unit", "scale", "ticks", "tick_labels")}
            chart[f"{axis}_axis"] = {part: value for part, value in parts.items() if value is not None}
    if kind == "subplots":
        chart["subplots"] = [_chart(each) for each in elements]
    elif kind in ("line", "scatter"):
        chart["series"] = [_series(kind, each["label"], each["points"]) for each in elements if each["points"]]
    elif kind in _ELEMENTS:
        chart[_ELEMENTS[kind]] = elements
    return chart


def _series(kind: str, label: str | None, points: list[Any]) -> dict[str, Any]:
    x, y = zip(*points, strict=True)
    return {"type": kind, "label": label, "x": list(x), "y": list(y), "length": len(points)}
