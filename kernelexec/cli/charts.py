"""Keeps a run's charts as files."""

import contextlib
import mimetypes
import os
from collections.abc import Collection
from pathlib import Path

from kernelexec.cli.workplace import Workplace
from kernelexec.errors import OptionError
from kernelexec.kernel.images import RASTER_TYPES
from kernelexec.models import Display, ExecutionResult
from kernelexec.platforms import Mount
from kernelexec.workspace.descriptors import opened
from kernelexec.workspace.folder import create_new

_SVG = "image/svg+xml"


def is_picture(display: Display) -> bool:
    return _is_raster(display) or _SVG in display.data


class ChartFolder:
    """Saves charts as numbered files, never over an existing one. The folder is made when the first chart arrives."""

    def __init__(self, directory: Path, workplace: Workplace, mounts: Collection[Mount]) -> None:
        self._directory = directory
        self._working_directory = workplace.folder
        self._number = 0
        writable = [mount.path for mount in mounts if mount.writable]
        # An earlier run's code may have written to the current directory.
        exposed = [workplace.folder, *writable, *([] if directory.is_absolute() else [Path()])]
        roots = [each.resolve() for each in exposed]
        place = _follow_own_links(directory, roots)
        place = workplace.stand_in.place_of(place) if workplace.stand_in else place
        self._root = min((each for each in roots if place.is_relative_to(each)), default=place)
        self._names = place.relative_to(self._root).parts

    def save(self, result: ExecutionResult) -> list[Path]:
        """Returns the path of each picture, which is the cell's own file if it wrote one."""
        written = {file.data: self._working_directory / file.path for file in result.files}
        paths = [written.get(image.data) or self._write(image.to_bytes(), image.mime_type) for image in result.images]
        drawings = (display.data.get(_SVG) for display in result.displays if not _is_raster(display))
        return paths + [self._write(svg.encode(errors="replace"), _SVG) for svg in drawings if isinstance(svg, str)]

    def _write(self, content: bytes, mime_type: str) -> Path:
        suffix = mimetypes.guess_extension(mime_type) or f".{mime_type.partition('/')[2]}"
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with opened(self._root, self._names, make=True) as fd:
                while True:
                    self._number += 1
                    name = f"chart-{self._number}{suffix}"
                    if os.path.lexists(self._directory / name):  # A stand-in lacks what another run has just saved.
                        continue
                    with contextlib.suppress(FileExistsError), create_new(fd, name) as file:
                        file.write(content)
                        return self._directory / name
        except OSError as error:
            reason = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
            if any(map(os.path.islink, (self._directory, *self._directory.parents))):
                reason = "It leads through a link, which the code could have made (see CHANGELOG.md)"
            raise OptionError(
                f"Cannot save a chart in {str(self._directory)!r}: {reason}. Choose another --output-dir."
            ) from None


def _follow_own_links(path: Path, exposed: Collection[Path]) -> Path:
    """Returns an absolute path, in which only the links outside the `exposed` folders have been resolved."""
    place = Path("/")
    for name in path.absolute().parts[1:]:
        if name == "..":
            place = place.parent
        elif any(map(place.is_relative_to, exposed)):
            place /= name
        else:
            place = Path(os.path.realpath(place / name))
    return place


def _is_raster(display: Display) -> bool:
    return any(kind in display.data for kind in RASTER_TYPES)
