"""The host's handles on warm template processes."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import kernelexec_kernel
from kernelexec import background
from kernelexec.errors import KernelStartError
from kernelexec_kernel.text import shorten
from kernelexec_kernel.wire import Channel, Message, ProtocolError

ENTRY_POINT = Path(kernelexec_kernel.__file__).with_name("__main__.py")
STEADY_HASHES = {"PYTHONHASHSEED": "0"}
"""With this in their environment, kernels agree on `hash()`, so that a session can go on in another one."""

DATA_MODULES = (
    "numpy",
    "numpy.random",
    "pyarrow",
    "pandas",
    "matplotlib",
    "matplotlib.figure",
    "matplotlib.pyplot",
    "cloudpickle",
)
"""These are always preloaded. Each is a small step, since a session that arrives meanwhile waits for it."""

ANALYSIS_MODULES = (
    [
        "scipy.stats",
        "seaborn",
        "sklearn.model_selection",
        "sklearn.preprocessing",
        "sklearn.linear_model",
        "sklearn.ensemble",
        "sklearn.metrics",
        "sklearn.cluster",
        "sklearn.decomposition",
        "sklearn.impute",
        "sklearn.pipeline",
        "sklearn.compose",
        "narwhals._pandas_like.namespace",  # scikit-learn imports this when it first meets a DataFrame.
        "openpyxl",
        "tabulate",
    ],
    [
        "statsmodels.api",
        "statsmodels.formula.api",
        "plotly.express",
        "sympy",
        "networkx",
        "bs4",
        "requests",
        "yaml",
        "tqdm",
        "docx",
        "pptx",
        "pypdf",
        "pdfplumber",
        "reportlab.platypus",
        "xlsxwriter",
        "xlrd",
        "wordcloud",
    ],
)
"""These are preloaded by default, most used first. Sessions get each group as soon as all of it is ready."""

_EXIT_SECONDS = 5
_log = logging.getLogger("kernelexec")


class Template:
    """One process from which kernels are forked."""

    def __init__(self, link: socket.socket) -> None:
        self.was_ready = False
        self.threaded: str | None = None
        """This is the module, if any, that started a thread as it was imported. The template has ended then."""
        self._channel = Channel(link)
        self._in_flight: deque[socket.socket] = deque()
        """These stay open until the template has them, since macOS may discard a socket that only a message holds."""
        self._settled = asyncio.Event()
        self._ended = asyncio.Event()
        asyncio.get_running_loop().add_reader(link, self._read)

    @property
    def is_alive(self) -> bool:
        return not self._ended.is_set()

    def fork(self, request: Message | None = None) -> socket.socket:
        """Returns a link to a new kernel, or to what `request` asks for. If the template has died, it is closed."""
        ours, theirs = background.lifeline()
        self._in_flight.append(theirs)
        self.send(request or {"type": "fork"}, [theirs.fileno()])
        return ours

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        try:
            self._channel.send(message, descriptors)
        except OSError:
            self.disconnect()

    async def wait_until_warm(self) -> None:
        """Returns once the template has finished its preloading, or has ended."""
        await self._settled.wait()

    async def wait_for_end(self) -> None:
        await self._ended.wait()

    def disconnect(self) -> None:
        """Ends the template, once it has served the requests that it has been sent."""
        if self.is_alive:
            asyncio.get_running_loop().remove_reader(self._channel.socket)
            self._channel.close()
        while self._in_flight:
            self._in_flight.pop().close()
        self._settled.set()
        self._ended.set()

    def _read(self) -> None:
        try:
            for message in self._channel.read():
                if message["type"] == "loaded":
                    self.threaded = message.get("threaded")
                elif message["type"] == "taken":
                    self._in_flight.popleft().close()
                else:
                    self.was_ready = True
                if message["type"] == "warm":
                    self._settled.set()
        except (EOFError, ProtocolError):
            self.disconnect()


class Templates:
    """A small template with pandas and Matplotlib, and a large one that is forked from it and imports more.

    A larger process costs more to fork, which a session does after every cell. So the small one stays in use.
    """

    def __init__(
        self,
        python: str,
        env: Mapping[str, str],
        folder: Path,
        worker: str | None,
        modules: Sequence[str],
        extensions: Sequence[Message],
    ) -> None:
        """Starts the small template, with the `modules`. Each of the `extensions` makes a larger one in the background.

        Without a `worker` to prepare for, the template imports nothing.
        """
        self._python = python
        self._log = folder / "stderr.log"
        ours, theirs = background.lifeline()
        try:
            with theirs, self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [python, "-u", ENTRY_POINT, str(theirs.fileno())],
                    env={**STEADY_HASHES, **env, "IPYTHONDIR": str(folder / "ipython")},
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C in the host's terminal is the host's to handle.
                )
        except OSError as error:
            ours.close()
            raise KernelStartError(f"The interpreter {python} could not be started: {error}") from error
        self.small = self._large = self._newest = Template(ours)
        self.small.send({"type": "prepare", "worker": worker, "modules": modules})
        self._extending = background.start(self._extend(extensions))

    @property
    def is_alive(self) -> bool:
        return self.small.is_alive and self._large.is_alive

    def choose(self, *, small: bool) -> Template:
        """Returns the small template, or the largest one that is ready."""
        return self.small if small else self._large

    async def wait_until_warm(self, *, small: bool) -> None:
        await self.small.wait_until_warm()
        if not self.small.was_ready:
            raise await self.failure()
        if not small:
            await asyncio.wait([self._extending])

    async def failure(self) -> KernelStartError:
        await self.close()
        stderr = shorten(self._log.read_text(errors="replace"), 4000).strip()
        stderr = (
            f"Its stderr:\n{stderr}"
            if stderr
            else "It exited before it was ready, and printed nothing. Run `kernelexec doctor`."
        )
        advice = ""
        if "No module named" in stderr:
            advice = f"\nA kernel's interpreter needs ipykernel: {self._python} -m pip install ipykernel"
        return KernelStartError(f"The kernel could not be started with {self._python}. {stderr}{advice}")

    async def close(self) -> None:
        self._extending.cancel()
        self.small.disconnect()
        if self._process.returncode is None:  # Until it is reaped, no other group can get its number.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # Kernels have left this group.
        await background.offload(self._process.wait)
        for template in (self._large, self._newest):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(template.wait_for_end(), _EXIT_SECONDS)
            template.disconnect()

    async def _extend(self, extensions: Sequence[Message]) -> None:
        await self.small.wait_until_warm()
        for extension in extensions:
            modules = list(extension["modules"])
            while modules and self.is_alive:
                new = self._newest = Template(self._large.fork({**extension, "type": "extend", "modules": modules}))
                await new.wait_until_warm()
                if new.is_alive:
                    old, self._large = self._large, new
                    if old is not self.small:
                        old.disconnect()
                    break
                if new.threaded not in modules:
                    _log.warning("The template ended while it was preloading %s", ", ".join(modules))
                    break
                modules.remove(new.threaded)
