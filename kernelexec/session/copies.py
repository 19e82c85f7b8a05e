"""Copies of what came from outside a session, without which its cells could not run again."""

import os
import stat
from typing import BinaryIO

from kernelexec.errors import WorkspaceError
from kernelexec.state.chunks import Content
from kernelexec.state.contents import read_content, write_content
from kernelexec.state.stored import StoredSession
from kernelexec.workspace import Folder

MAX_KEPT_BYTES = 2 * 2**30


class Copies:
    """Each method blocks. The copies are chunks, so a fork shares them and a repeated one costs nothing."""

    def __init__(self, stored: StoredSession) -> None:
        self._stored = stored
        self._chunks = stored.chunks

    def read(self, file: BinaryIO) -> Content:
        """Copies a file into chunks, which the caller has to keep in use."""
        with self._chunks.adding() as batch:
            return read_content(file.fileno(), os.fstat(file.fileno()).st_size, batch.add)

    def keep_file(self, file: BinaryIO) -> Content | None:
        """Keeps a file's content for as long as the session lasts. Returns None if there is no room."""
        with self._chunks.in_use():
            try:
                is_too_large = os.fstat(file.fileno()).st_size > self._room()
                return None if is_too_large else self.keep([self.read(file)])[0]
            except OSError:
                return None

    def keep_bytes(self, values: list[bytes]) -> list[Content] | None:
        with self._chunks.in_use():
            try:
                if sum(map(len, values)) > self._room():
                    return None
                with self._chunks.adding() as batch:
                    contents = [batch.add_bytes(each) for each in values]
                return self.keep(contents)
            except OSError:
                return None

    def keep(self, contents: list[Content]) -> list[Content]:
        self._stored.keep(contents)
        return contents

    def has(self, content: Content | None) -> bool:
        return content is not None and self._chunks.has(content)

    def write(self, content: Content, file: BinaryIO) -> None:
        write_content(file.fileno(), content, self._chunks)

    def put(self, content: Content, folder: Folder, path: str, modified_ns: int | None = None, mode: int = 0) -> None:
        """Makes or replaces a file."""
        folder.remove(path)
        try:
            with folder.create(path) as file:
                self.write(content, file)
                if mode:
                    os.fchmod(file.fileno(), stat.S_IMODE(mode) & 0o777)
                if modified_ns is not None:
                    os.utime(file.fileno(), ns=(modified_ns, modified_ns))
        except OSError as error:
            raise WorkspaceError(f"The file {path!r} cannot be written: {error.strerror}") from error

    def _room(self) -> int:
        return MAX_KEPT_BYTES - sum(size for _, size in self._stored.kept())
