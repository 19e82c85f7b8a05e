"""Keeps a cell's pictures as files."""

import mimetypes
from pathlib import Path

from kernelexec.errors import OptionError
from kernelexec.kernel.images import RASTER_TYPES
from kernelexec.models import Display, ExecutionResult

_SVG = "image/svg+xml"


def is_picture(display: Display) -> bool:
    return _is_raster(display) or _SVG in display.data


class ChartFolder:
    """Made when the first chart arrives. Files are numbered, and an existing one is never replaced."""

    def __init__(self, directory: Path, working_directory: Path) -> None:
        self._directory = directory
        self._working_directory = working_directory
        self._number = 0

    def save(self, result: ExecutionResult) -> list[Path]:
        """The path of each picture, which is the cell's own file if it wrote one."""
        written = {file.data: self._working_directory / file.path for file in result.files}
        paths = [written.get(image.data) or self._write(image.to_bytes(), image.mime_type) for image in result.images]
        drawings = (display.data.get(_SVG) for display in result.displays if not _is_raster(display))
        return paths + [self._write(svg.encode(errors="replace"), _SVG) for svg in drawings if isinstance(svg, str)]

    def _write(self, content: bytes, mime_type: str) -> Path:
        suffix = mimetypes.guess_extension(mime_type) or f".{mime_type.partition('/')[2]}"
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            while True:
                self._number += 1
                path = self._directory / f"chart-{self._number}{suffix}"
                try:
                    with path.open("xb") as file:
                        file.write(content)
                except FileExistsError:
                    continue
                return path
        except OSError as error:
            reason = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise OptionError(
                f"Cannot save a chart in {str(self._directory)!r}: {reason}. Choose another --output-dir."
            ) from None


def _is_raster(display: Display) -> bool:
    return any(kind in display.data for kind in RASTER_TYPES)
