"""An executor's sessions at one vendor."""

import asyncio

from kernelexec import background
from kernelexec.backends.service import ServicePool
from kernelexec.backends.vendors.sandbox import Driver, VendorOptions
from kernelexec.backends.vendors.session import VendorSession
from kernelexec.errors import UnsupportedLanguageError
from kernelexec.kernel.languages import PYTHON, Language, canonical
from kernelexec.models import SessionInfo


class _PythonOnly:
    def get(self, language: str) -> Language:
        if canonical(language) != PYTHON:
            raise UnsupportedLanguageError(f"This executor cannot run {language!r}. Supported: {PYTHON}.")
        return Language(PYTHON, PYTHON, holds=lambda value: True)

    def names(self) -> list[str]:
        return [PYTHON]


class VendorPool(ServicePool[VendorSession]):
    options: VendorOptions

    def __init__(self, driver: Driver, options: VendorOptions) -> None:
        super().__init__()
        self.options = options
        self.languages = _PythonOnly()
        self._driver = driver
        self._deletions: set[asyncio.Task[bool]] = set()
        self._closing = asyncio.Lock()

    def _make_session(self, session_id: str, *, durable: bool) -> VendorSession:
        return VendorSession(session_id, self._driver, self.options)

    async def exists(self, session_id: str) -> bool:
        return session_id in self.open_sessions

    async def describe(self) -> list[SessionInfo]:
        return [session.info() for session in self.open_sessions.values()]

    async def delete(self, session_id: str) -> bool:
        deletion = background.start(self._delete(session_id))
        self._deletions.add(deletion)
        deletion.add_done_callback(self._deletions.discard)
        return await deletion

    async def close(self) -> None:
        async with self._closing:
            await asyncio.gather(*self._deletions, *map(self._delete, self.open_sessions))
            await self._driver.close()

    async def _delete(self, session_id: str) -> bool:
        session = await self.forget(session_id)
        if session:
            await session.delete_sandbox()
        return session is not None
