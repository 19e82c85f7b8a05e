"""Requests to an object store, each of which ends on time and fails with one of our errors."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from kernelexec import background
from kernelexec.errors import OptionError, StateError
from kernelexec.extras import requiring

if TYPE_CHECKING:
    from obstore import Bytes, ObjectMeta, UpdateVersion
    from obstore.store import RetryConfig

T = TypeVar("T")

REQUEST_SECONDS = 10
TRANSFER_SECONDS = 60
_AT_ONCE = 8
# Without a bound for the whole process, many sessions' chunks would crowd out the lease's renewal.
_TRANSFERS_AT_ONCE = 16
_RETRIES: "RetryConfig" = {
    "max_retries": 3,
    "retry_timeout": timedelta(seconds=REQUEST_SECONDS),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=2), "base": 2},
}


class Conflict(Exception):
    """A conditional write has found another version of its object."""


class Objects:
    """The objects below one URL. Its methods are for the engine's loop, and raise `StateError`."""

    def __init__(self, url: str) -> None:
        with requiring("bucket", "obstore"):
            from obstore import exceptions, store

        self.url = url
        self.transfers = asyncio.Semaphore(_TRANSFERS_AT_ONCE)
        """Hold this while a chunk is on its way."""
        self._errors = exceptions
        try:
            self._store = store.from_url(url, retry_config=_RETRIES)
        except (exceptions.BaseError, ValueError) as error:
            raise OptionError(f"Invalid state_dir {url!r}, or settings for it: {_reason(error)}") from None

    async def get(self, path: str, seconds: float = REQUEST_SECONDS) -> "tuple[Bytes, UpdateVersion] | None":
        """Returns an object's content and version, or None if there is no such object."""
        async with self._asking(seconds):
            with contextlib.suppress(FileNotFoundError):
                found = await self._store.get_async(path)
                version = _version(found.meta)
                return await found.bytes_async(), version
        return None

    async def put(self, path: str, content: bytes, seconds: float = REQUEST_SECONDS) -> None:
        async with self._asking(seconds):
            await self._store.put_async(path, content, use_multipart=False)

    async def replace(self, path: str, content: bytes, version: "UpdateVersion | None") -> "UpdateVersion":
        """Writes an object that has this version, or with None is not there. Otherwise it raises `Conflict`."""
        async with self._asking(REQUEST_SECONDS):
            try:
                return _version(await self._store.put_async(path, content, mode=version or "create"))
            except (self._errors.AlreadyExistsError, self._errors.PreconditionError):
                raise Conflict from None

    async def copy(self, source: str, path: str) -> bool:
        """Has the store copy an object. Returns False if that has gone."""
        async with self._asking(TRANSFER_SECONDS):
            with contextlib.suppress(FileNotFoundError):
                await self._store.copy_async(source, path)
                return True
        return False

    async def remove(self, paths: Collection[str]) -> None:
        if paths:
            async with self._asking(TRANSFER_SECONDS):
                with contextlib.suppress(FileNotFoundError):  # Only some stores mind. A later sweep gets the rest.
                    await self._store.delete_async(list(paths))

    async def below(self, prefix: str) -> "list[ObjectMeta]":
        found: list[ObjectMeta] = []
        pages = self._store.list(prefix, chunk_size=1000)
        while True:
            async with self._asking(REQUEST_SECONDS):
                if not (page := await anext(pages, None)):
                    return found
            found += page

    async def folders_below(self, prefix: str) -> list[str]:
        async with self._asking(TRANSFER_SECONDS):
            return list((await self._store.list_with_delimiter_async(prefix))["common_prefixes"])

    @contextlib.asynccontextmanager
    async def _asking(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise StateError(f"The bucket {self.url} did not answer within {seconds:g} s.") from None
        except (self._errors.BaseError, OSError, ValueError, NotImplementedError) as error:
            raise StateError(f"The bucket {self.url} cannot be used: {_reason(error)}.") from error


async def side_by_side(work: Callable[[T], Awaitable[object]], items: Iterable[T]) -> None:
    """Does the work for several items at a time. The first failure ends it all."""
    waiting = iter(items)

    async def serve() -> None:
        for item in waiting:
            await work(item)

    workers = [background.start(serve()) for _ in range(_AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    finally:
        await background.cancel_and_wait(*workers)


def _version(details: Mapping[str, Any]) -> "UpdateVersion":
    version: Any = {key: details[key] for key in ("e_tag", "version") if details[key]}
    return version  # type: ignore[no-any-return]


def _reason(error: Exception) -> str:
    """Returns the gist of an error. The model may read it, and the store's whole reply can name our access key."""
    text = str(error).partition("\n\nDebug source")[0]
    if code := re.search(r"<Code>(\w+)</Code>", text):
        return f"it answers {code[1]}"
    return re.split(r"[<{\n]", text)[0].rstrip(": .")[:300]
