"""Makes a manager's sessions, and starts and ends their kernels."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from kernelexec.backends.cell import Cell
from kernelexec.backends.report import Report
from kernelexec.backends.targets import Target
from kernelexec.background import offload
from kernelexec.descriptors import raise_descriptor_limit
from kernelexec.errors import KernelStartError, LimitError, UnsupportedError, WorkspaceError
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.limits.budget import MEGABYTE
from kernelexec.kernel.limits.disk import ENTRY_BYTES, DiskUsage
from kernelexec.options import Options
from kernelexec.platforms import Launcher
from kernelexec.platforms.base import Provisioner
from kernelexec.platforms.folders import Layout, Scratch, remove_abandoned
from kernelexec.platforms.sandbox_options import ConfinedOptions, SandboxOptions
from kernelexec.platforms.spares import Spares
from kernelexec.requirements import package_name
from kernelexec.session import temporary
from kernelexec.session.archive import Archive
from kernelexec.session.files import SessionFiles
from kernelexec.session.link import PoolLink
from kernelexec.session.packages.installer import Installer, SharedPackages
from kernelexec.session.preloading import Preloader, is_plain
from kernelexec.session.session import LocalSession
from kernelexec.session.state_dirs import StateDir, open_state_dir
from kernelexec.state.stored import StoredSession
from kernelexec.workspace import remove_tree


class SessionFactory:
    """Holds what a manager's sessions share: the provisioner, the spare kernels and the `state_dir`."""

    def __init__(
        self,
        launcher: Launcher,
        options: Options,
        wait_for_room: Callable[[SessionFiles], Awaitable[None]],
        on_room: Callable[[], None],
        on_wanted: Callable[[str], None],
    ) -> None:
        self.options = options
        self.live_kernels = 0
        self.scratch = Scratch()
        self.provisioner = launcher._provision(options, self.scratch)
        self._shared: SharedPackages | None = None
        if isinstance(options, ConfinedOptions) and options.packages:
            self._shared = SharedPackages(options.packages, self._start_for_shared_packages, self.scratch.new_folder)
        is_built_in = self.provisioner.python_worker == "python"
        if options.undo_depth and not is_built_in:
            raise UnsupportedError("undo_depth needs snapshots, which a kernel started from a kernelspec cannot have")
        if options.tools and not is_built_in:
            raise UnsupportedError("tools need the built-in Python kernel, and cannot be called from a kernelspec's")
        if options.preload and not is_built_in:
            raise UnsupportedError("preload needs the built-in Python kernel, so leave out kernel=")
        self.undo_depth = int(is_built_in) if options.undo_depth is None else options.undo_depth
        # A container's memory limit would count packages that its session never imports.
        by_default = options.packages if isinstance(options, SandboxOptions) and options.preload is None else None
        self._preloader = Preloader(options.preload or [], [*map(package_name, by_default or ())], self._shared)
        self.spares = Spares(self.provisioner, self.scratch, options.working_directory, self._preloader.preload)
        self.state_dir = open_state_dir(options, self.provisioner.isolation, self.scratch, on_wanted)
        self.vet_options: Callable[[Path], None] = lambda file: None
        """This may rewrite the file of a saved session's options before it is read. It may block."""
        self._wait_for_room = wait_for_room
        self._on_room = on_room
        if options.working_directory:
            _require_directory(options.working_directory)

    async def open(self, link: PoolLink, report: Report, target: Target, cell: Cell | None) -> LocalSession:
        """Opens or creates a session, for `cell` if that is its first call."""
        directory = target.directory
        small = self.provisioner.has_small_kernels and cell is not None and is_plain(cell)
        if self.state_dir and not target.is_one_off:
            directory = directory or self.options.working_directory
            session = await self._open_saved(self.state_dir, link, report, directory)
        else:
            if directory in (None, self.options.working_directory):
                layout = self.spares.reserve(small=small)
            else:
                layout = self._make_layout(self.scratch.new_folder("session"), directory)
            stored = StoredSession(layout.folder)
            archive = Archive(stored, link.session_id, self.provisioner.isolation, self.options.ttl, report)
            session = LocalSession(link, self, layout, report, archive)
        session.runtime.is_small = small and not session.runtime.history.execution_count
        return session

    async def warm_up(self) -> None:
        """Waits for the templates and the spare kernels. Raises `OptionError` if `preload` names what cannot load."""
        needs_spares = not self.state_dir or self.options.preload
        await (self.spares.fill() if needs_spares else self.provisioner.wait_until_warm())
        if self.state_dir:
            await self.state_dir.check()
        self._preloader.require_success()

    @property
    def has_room(self) -> bool:
        """Tells whether a kernel can start without evicting another."""
        return self.live_kernels < self.options.max_sessions

    def new_installer(self) -> Installer:
        return Installer(self._shared, self.provisioner.python_worker, self.scratch.new_folder)

    async def acquire(self, files: SessionFiles, provisioner: Provisioner, *, small: bool) -> Kernel:
        async def start() -> Kernel:
            if provisioner is not self.provisioner:  # A spare has the executor's options.
                await self.spares.cancel(files.layout)
            return await self.spares.claim(files.layout) or await provisioner.start(files.layout, small=small)

        if not files.is_temporary:
            await self._wait_for_room(files)
        return await self._start(files, start)

    async def branch(self, files: SessionFiles, provisioner: Provisioner, parent: Kernel, snapshot: int) -> Kernel:
        """Starts a kernel from one of the parent's snapshots. The caller has checked `has_room`."""
        return await self._start(files, lambda: provisioner.branch(files.layout, parent, snapshot))

    async def _start(self, files: SessionFiles, start: Callable[[], Awaitable[Kernel]]) -> Kernel:
        self.live_kernels += 1
        raise_descriptor_limit()
        try:
            _require_directory(files.layout.workspace)  # A cell may have removed it.
            kernel = await start()
        except BaseException as error:
            self._give_back()
            if isinstance(error, OSError):
                raise KernelStartError(f"The kernel could not be started: {error}") from error
            raise
        if not self.provisioner.is_trusted:
            await temporary.hand_over(files, kernel)
        return kernel

    async def release(self, kernel: Kernel, keep_in: Layout | None) -> None:
        """Ends a kernel. Its temporary files move to the session folders `keep_in`, if those are given."""
        try:
            await kernel.end()
            if keep_in:
                await temporary.keep(kernel, keep_in)
        finally:
            self._give_back()
            await kernel.close()

    def require_room(self, layout: Layout, kernel: Kernel | None, growth: int, at_most: int | None) -> int | None:
        """Raises `LimitError` if `growth` more bytes would take a session past `max_disk`. It blocks.

        It measures only if a use of `at_most` leaves no room, and returns the same bound for afterwards.
        """
        if growth <= 0 or not isinstance(self.options, SandboxOptions):
            return at_most
        if at_most is not None and at_most + growth <= self.options.max_disk * MEGABYTE:
            return at_most + growth + ENTRY_BYTES
        used = kernel.guard.disk_use() if kernel else None
        used = sum(map(DiskUsage().add_path, layout.charged_folders)) if used is None else used
        if used + growth > self.options.max_disk * MEGABYTE:
            raise LimitError(
                f"Nothing was written: {growth / MEGABYTE:.1f} MB more would take the session past its disk limit of "
                f"{self.options.max_disk:g} MB (max_disk), of which it uses {used / MEGABYTE:.1f} MB. "
                "Delete files, or raise the limit."
            )
        return used + growth + ENTRY_BYTES

    async def sweep(self) -> None:
        """Removes what killed hosts left behind, and saved sessions that have expired."""
        await offload(remove_abandoned, self.scratch.parent)
        if self.state_dir:
            await self.state_dir.sweep()

    async def close(self) -> None:
        if self._shared:
            await self._shared.close()
        if self.state_dir:
            await self.state_dir.close()
        await self.spares.close()
        await self.provisioner.close()
        await offload(self.scratch.remove)

    async def _start_for_shared_packages(self) -> Kernel:
        """Starts a kernel whose own packages are the folder that all others get read-only."""
        assert self.provisioner.shared_packages
        await offload(remove_tree, self.provisioner.shared_packages / "lib")  # A failed attempt may have left some.
        return await self.provisioner.start(Layout.create(self.provisioner.shared_packages.parent, None), small=True)

    def _give_back(self) -> None:
        self.live_kernels -= 1
        self._on_room()

    async def _open_saved(
        self, state_dir: StateDir, link: PoolLink, report: Report, directory: Path | None
    ) -> LocalSession:
        raise_descriptor_limit()
        archive = await state_dir.open(link.session_id, report)
        try:
            if manifest := archive.stored.manifest:
                directory = Path(manifest.working_directory) if manifest.working_directory else None
            layout = self._make_layout(archive.stored.folder, directory)
            if layout.options.exists():
                await offload(self.vet_options, layout.options)
            await archive.begin(directory)
            return LocalSession(link, self, layout, report, archive)
        except BaseException:
            await state_dir.abandon(archive.stored)
            raise

    def _make_layout(self, folder: Path, directory: Path | None) -> Layout:
        if directory:
            self.provisioner.check_directory(directory)
            _require_directory(directory)
        try:
            return Layout.create(folder, directory)
        except OSError as error:
            raise WorkspaceError(f"The session's folder {folder} cannot be used: {error.strerror}") from error


def _require_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WorkspaceError(f"The working directory {path} cannot be used: {error.strerror}") from error
