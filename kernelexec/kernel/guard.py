"""What the host asks of whatever watches a kernel from outside."""

from kernelexec.models import Usage


class Guard:
    """Measures a kernel and holds it to its limits. This one sees nothing, as of a container in a virtual machine."""

    @property
    def sees_processes(self) -> bool:
        return type(self) is not Guard

    def before_request(self) -> None:
        """Notes that a worker has been asked something. It is on the path of every call, as is `after_cell`."""

    async def after_cell(self) -> None:
        """Blames the cell that has just ended for a limit that the kernel is now past."""

    async def before_start(self) -> str | None:
        """Returns the shared mappings of the newest worker, if it cannot read its own. One that wakes needs them."""
        return None

    async def after_thaw(self) -> None:
        """Readies a worker that has just come from a snapshot."""

    async def close(self) -> None:
        """Ends the processes that are left, where the keeper cannot find them all."""

    def rouse(self) -> None:
        """Notes that a command is about to start."""

    async def is_over_memory(self) -> bool:
        """Tells whether the kernel, as it is now, is past its memory limit."""
        return False

    async def state_size(self) -> int | None:
        """Returns the bytes that the largest worker or snapshot holds beyond a fresh worker."""
        return None

    async def excuse_growth(self, size_when_saved: int) -> None:
        """Stops charging for what a loaded state takes beyond its size when it was saved."""

    def wants_processor(self) -> bool:
        """Tells whether the front, or a process that it has killed, is waiting for a core."""
        return False

    def count_as_fresh(self) -> None:
        """Stops charging for the memory that the kernel holds now, which is before its first cell."""

    def disk_use(self) -> int | None:
        """Returns the bytes that are charged to `max_disk`, if there is that limit. It blocks."""
        return None

    def restart_peak(self) -> None:
        """Forgets how much memory the kernel has held so far."""

    async def take_usage(self) -> Usage | None:
        """Returns what the kernel has used since this was last called."""
        return None

    async def measure(self) -> tuple[float, float]:
        """Returns the kernel's CPU seconds so far, and the bytes that it holds now."""
        return 0, 0

    def open_files(self) -> list[tuple[int, int]]:
        """Returns the inode and the time of the last change of each file that the kernel's processes hold open."""
        return []

    def written_files(self) -> set[int]:
        """Returns the inodes that are open for writing in processes that go on running. It blocks."""
        return set()

    def mapped_files(self) -> set[int]:
        """Returns the inodes that the kernel's processes can write to through a mapping. It blocks."""
        return set()
