"""The limit policy's decisions, on a scripted sampler. No process is started."""

import asyncio
import contextlib
import signal

import pytest

from kernelexec.background import get_loop
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.limits.budget import MEGABYTE, DiskLimit, KernelLimits
from kernelexec.kernel.limits.policy import LimitPolicy
from kernelexec.kernel.limits.sampler import Listing, Meter, Sampler
from kernelexec_kernel.platforms.process import AUTOSAVER, SNAPSHOT, ProcessRecord

FRONT = ProcessRecord(1, 0, started=0)
MEMORY = KernelLimits(memory=100 * MEGABYTE)


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, get_loop()).result()


class Script(Sampler, Meter):
    """A kernel whose processes and sizes a test states. They stay listed when they are killed, as slow ones do."""

    def __init__(self):
        super().__init__()
        self.time = 100.0
        self.sizes = {}
        self.clocks = {}
        self.signals = []

    def start(self, megabytes=0, **fields):
        self.time += 0.001
        process = ProcessRecord(len(self.sizes) + 2, FRONT.pid, self.time, **fields)
        self.grow(process, megabytes)
        return process

    def grow(self, process, megabytes):
        self.sizes[process] = megabytes * MEGABYTE
        self.clocks[process.pid] = self.clocks.get(process.pid, 0) + 10**9

    def sent(self, number=signal.SIGKILL):
        return {process for process, each in self.signals if each == number}

    def _list(self):
        running = [each for each in self.sizes if not each.is_frozen]
        frozen = [each for each in self.sizes if each.is_frozen]
        return Listing(FRONT, running, frozen, clocks=dict(self.clocks), cpu_seconds=sum(self.clocks.values()) / 1e9)

    def now(self):
        return self.time

    def meter(self, fresh):
        return self

    def send(self, process, number):
        self.signals.append((process, number))
        return True

    def is_runnable(self, process):
        return process.state == b"R"

    def open_files(self, process):
        return []

    def written_files(self):
        return set()

    mapped_files = written_files

    def charges(self, listing, limit):
        return {each: self.sizes[each] for each in listing.running}

    def estimate(self, listing):
        return sum(self.charges(listing, 0).values())

    def state_size(self, processes):
        return max(self.sizes[each] for each in processes)

    def snapshots_exceed(self, listing, limits):
        return sum(self.sizes[each] for each in listing.frozen) > limits.snapshot_memory


class Scene:
    """A policy over a script with one worker, and a kernel that is never connected."""

    def __init__(self, folder, limits):
        async def new_kernel():
            return Kernel(folder, max_output=1000)

        self.script = Script()
        self.worker = self.script.start()
        self.policy = LimitPolicy(run(new_kernel()), self.script, limits)
        self.activity = self.policy.kernel.activity
        self.blamed = None
        """This is the limit that the last request has passed."""

    @contextlib.contextmanager
    def request(self, *, is_cell=True):
        self.script.time += 1
        self.activity.begin_request("python", is_cell=is_cell)
        self.policy.before_request()
        yield
        if is_cell:
            run(self.policy.after_cell())
        violation = self.activity.end_request()
        self.blamed = violation and violation.reason

    def look(self):
        for _ in range(2):  # The first look at a request may be put off.
            self.policy.look()


@pytest.fixture
def watch(tmp_path):
    (tmp_path / "tmp").mkdir()
    return lambda limits: Scene(tmp_path, limits)


def test_the_largest_processes_go_until_the_rest_fit_and_are_blamed_once(watch):
    it = watch(MEMORY)
    with it.request():
        large, middling, _ = (it.script.start(size) for size in (90, 70, 60))
        it.look()
    assert (it.blamed, it.script.sent()) == ("out_of_memory", {large, middling})
    with it.request():
        it.script.grow(it.worker, 1)
        it.look()
    assert it.blamed is None


@pytest.mark.parametrize(("size", "blamed"), [(100, None), (103, "out_of_memory")])
def test_a_cell_that_ends_just_over_is_blamed_with_no_kill(watch, size, blamed):
    it = watch(MEMORY)
    with it.request():
        it.script.grow(it.worker, size)
        it.look()
    assert (it.blamed, it.script.signals) == (blamed, [])


def test_a_kill_between_cells_is_told_to_the_next(watch):
    it = watch(MEMORY)
    child = it.script.start(200)
    it.look()
    (notice,) = it.activity.take_notices()
    assert it.script.sent() == {child} and "memory limit of 100 MB" in notice.text


@pytest.mark.parametrize("is_cell", [True, False], ids=["a copy", "the engine's request"])
@pytest.mark.parametrize(("size", "blamed"), [(400, None), (410, "out_of_memory")])
def test_the_engines_copies_have_room_and_are_no_peak(watch, is_cell, size, blamed):
    it = watch(MEMORY)
    with it.activity.copying() if is_cell else contextlib.nullcontext(), it.request(is_cell=is_cell):
        it.script.grow(it.worker, size)
        it.look()
    it.script.grow(it.worker, 10)
    assert it.blamed == blamed and run(it.policy.take_usage()).peak_memory <= 10


def test_growth_from_loading_is_excused_until_it_is_freed(watch):
    it = watch(MEMORY)
    it.script.grow(it.worker, 250)
    run(it.policy.excuse_growth(50 * MEGABYTE))
    assert run(it.policy.state_size()) == 50 * MEGABYTE
    for size, blamed in ((290, None), (20, None), (290, "out_of_memory")):
        with it.request():
            it.script.grow(it.worker, size)
            it.look()
        assert it.blamed == blamed


def test_a_cells_runaways_are_all_stopped_before_any_is_killed(watch):
    it = watch(KernelLimits(processes=3))
    it.script.start()
    with it.request():
        new = {it.script.start() for _ in range(4)}
        it.look()
    assert (it.blamed, it.script.sent()) == ("too_many_processes", new)
    assert [number for _, number in it.script.signals] == [signal.SIGSTOP] * 4 + [signal.SIGKILL] * 4


def test_a_small_excess_of_processes_has_to_last(watch):
    it = watch(KernelLimits(processes=1))
    child = it.script.start()
    it.look()
    assert it.script.signals == []
    it.script.time += 1
    it.look()
    assert it.script.sent() == {child}


def test_the_process_with_most_threads_goes_first(watch):
    it = watch(KernelLimits(tasks=50))
    many, _ = it.script.start(threads=45), it.script.start(threads=10)
    with it.request():
        it.look()
    assert (it.blamed, it.script.sent()) == ("too_many_processes", {many})


@pytest.mark.parametrize(
    ("limits", "checkpoints", "ended"),
    [
        (KernelLimits(snapshots=2), 0, 2),
        (KernelLimits(snapshots=2), 1, 1),
        (KernelLimits(snapshot_memory=35 * MEGABYTE), 0, 1),
    ],
)
def test_autosaves_make_room_first_and_then_the_oldest_snapshots(watch, limits, checkpoints, ended):
    it = watch(limits)
    it.activity.note_checkpoints(checkpoints)
    oldest, _, autosave, _ = (it.script.start(10, name=name) for name in (SNAPSHOT, SNAPSHOT, AUTOSAVER, SNAPSHOT))
    it.look()
    assert it.script.sent() == set([autosave, oldest][:ended]) and it.activity.take_notices() == []


def test_usage_has_the_peak_and_the_time_since_the_last(watch):
    it = watch(KernelLimits())
    with it.request():
        for size in (80, 5):
            it.script.grow(it.worker, size)
            it.look()
    usages = [run(it.policy.take_usage()) for _ in range(2)]
    assert [(each.cpu_seconds, each.peak_memory) for each in usages] == [(2, 80), (0, 5)]


def test_a_killed_process_that_waits_for_a_core_earns_time(watch):
    it = watch(MEMORY)
    it.script.start(200, state=b"R")
    assert not it.policy.wants_processor()
    it.look()
    assert it.policy.wants_processor()


def test_growth_on_disk_between_cells_ends_only_what_has_been_running(watch, tmp_path):
    it = watch(KernelLimits(disk=DiskLimit(MEGABYTE, [tmp_path], [], [], room_for_copies=0, keeps_copies=False)))
    writer = it.script.start()
    for name, killed in (("first", set()), ("second", {writer})):
        (tmp_path / name).write_bytes(b"x" * 2 * MEGABYTE)
        it.script.grow(writer, 0)
        it.policy.disk.settle()
        assert it.script.sent() == killed


def test_what_outlives_a_kernel_is_ended(watch):
    it = watch(KernelLimits())
    run(it.policy.close())
    assert it.script.sent() == {it.worker}
