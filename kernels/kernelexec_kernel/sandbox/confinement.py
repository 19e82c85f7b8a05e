"""The steps that confine a kernel, each named after the process that takes it."""

from __future__ import annotations

import os
import resource
import signal
import socket
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelexec_kernel import processes
from kernelexec_kernel.platforms.linux import syscalls
from kernelexec_kernel.sandbox import gateway, landlock, namespaces, nesting, policy, seccomp, view
from kernelexec_kernel.sandbox.supervisor import Supervisor
from kernelexec_kernel.sandbox.view import Exposure
from kernelexec_kernel.wire import Message

_PR_SET_PDEATHSIG = 1
_READABLE_IN_PROC = (
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/proc/stat",
    "/proc/loadavg",
    "/proc/uptime",
    "/proc/filesystems",
)
_TERMINALS = ("/dev/ptmx", "/dev/pts")
# joblib, and so scikit-learn, fails if it can see these and cannot read them. Landlock cannot hide a file.
_CPU_QUOTAS = ("/sys/fs/cgroup/cpu.max", "/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us")


class Confinement:
    def __init__(self, settings: Message) -> None:
        if syscalls.MACHINE not in syscalls.MACHINES or struct.calcsize("P") != 8:
            raise OSError(f"the sandbox knows the system calls of 64-bit {' and '.join(syscalls.MACHINES)} only")
        self._settings = settings
        self._network: bool = settings["network"]
        self._has_namespaces = {"namespaces": True, "landlock": False}[settings["isolation"]]
        self._own = [Exposure(*each) for each in settings["exposures"]]
        self._exposures = [*view.system(settings["configuration"], network=self._network), *self._own]
        self._landlock_version = landlock.version()
        self._parent: Message | None = settings.get("parent")
        self._may_have_branches: bool = settings.get("may_have_branches", False)
        self._is_successor = False
        self._fronts_end: socket.socket | None = None
        self.requests: socket.socket | None = None
        """On this socket the keeper hears of a front's wish for a successor."""
        if self._may_have_branches:
            self._fronts_end, self.requests = socket.socketpair()
        self.doors: nesting.SandboxDoors | None = None
        """A front has these if its session may have branches."""

    def spawn_front(self, main: Callable[[], object]) -> int:
        """Starts the front as a child of the keeper, and returns its pid. `main` has to begin with `in_front`."""
        # The keeper holds the network, so that each of its fronts has the same one.
        own_network = 0 if self._network else namespaces.NEW_NETWORK
        self._to_keeper, self._from_front = socket.socketpair()
        with self._to_keeper:
            if self._parent:
                _volunteer_for_oom_kill()  # A nested front may not open its own files in /proc.
                nesting.join(self._parent)
                front = nesting.spawn_nested(main, own_network, self._to_keeper, self._from_front)
                nesting.enter(front.own_pids)
                return front.pid
            if self._has_namespaces:
                namespaces.enter_users(namespaces.NEW_PIDS | own_network)
            return processes.spawn(main)

    def spawn_successor(self, main: Callable[[], object]) -> nesting.NestedFront:
        """Does as `spawn_front`, in a sandbox that is nested in the present front's and has the same folders."""
        self._is_successor = True
        self._to_keeper, self._from_front = socket.socketpair()
        with self._to_keeper, self._from_front:
            _volunteer_for_oom_kill()
            return nesting.spawn_nested(main, 0, self._to_keeper, self._from_front)

    def in_keeper(self, front: int) -> Supervisor | None:
        """Takes the keeper's last step, which `in_front` waits for."""
        with self._from_front:
            listeners = [] if self._has_namespaces else socket.recv_fds(self._from_front, 1, 1)[1]
        syscalls.drop_capabilities()  # The supervisor acts for cells, and must not lend them root's rights.
        writable = [each.source for each in self._own if each.writable]
        return Supervisor(listeners[0], front, writable) if listeners else None

    def in_front(self, keeping: Sequence[int] = ()) -> None:
        """Confines a new front. Of its keeper's descriptors, it is left with those in `keeping`."""
        self._from_front.close()
        os.setsid()
        if self.requests and self._fronts_end:
            self.requests.close()
            os.dup2(1, 0)  # In place of the pipe for leases.
            processes.close_descriptors_except([*keeping, self._to_keeper.fileno(), self._fronts_end.fileno()])
            self.doors = nesting.SandboxDoors(self._fronts_end)
        if not (self._parent or self._is_successor):
            _volunteer_for_oom_kill()
        syscalls.forbid_new_privileges()
        rules = self._use_namespaces() if self._has_namespaces else self._use_landlock()
        set_resource_limits(self._settings)
        syscalls.drop_capabilities()
        if self._has_namespaces:
            syscalls.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        syscalls.set_dumpable(False)
        listener = seccomp.install(rules)
        with self._to_keeper:
            if listener is not None:
                socket.send_fds(self._to_keeper, [b"."], [listener])
                os.close(listener)
            # Until the keeper is ready, the host could take its helper for the front, and a branch would get no lease.
            self._to_keeper.recv(1)

    @property
    def in_child(self) -> Callable[[], None] | None:
        """Returns the step that each worker and command has to take. Namespaces leave none."""
        return None if self._has_namespaces else self._hide_processes

    def complete_environment(self) -> None:
        """Sets the variables without which DuckDB reads /proc/self/cgroup, and fails when Landlock refuses that."""
        if not self._has_namespaces:
            megabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 10**6
            os.environ.setdefault("SLURM_CPUS_ON_NODE", str(len(os.sched_getaffinity(0))))
            os.environ.setdefault("SLURM_MEM_PER_NODE", str(megabytes))

    def _hide_processes(self) -> None:
        """The front must read /proc to find the session's processes, but there a cell could read about the host's."""
        readable = [(Exposure(path, path), landlock.READ_FILE) for path in _READABLE_IN_PROC if os.path.exists(path)]
        self._restrict_files([*readable, (Exposure("/proc", "/proc"), landlock.READ_FOLDER)])

    def _use_namespaces(self) -> list[seccomp.CallRule]:
        most_tasks = self._settings["max_tasks"]
        has_new_network = not (self._network or self._is_successor)
        if has_new_network:
            namespaces.start_loopback()
        way_out = self._settings.get("gateway") if has_new_network else None
        host = gateway.connect(way_out["folder"]) if way_out else None  # While the host's files are in sight.
        namespaces.build_world(
            self._exposures, network=self._network, most_tasks=most_tasks, home=self._settings["home"]
        )
        if way_out and host:
            with host:
                gateway.send_sockets(host, way_out["listeners"])
        namespaces.add_workspace_aliases(self._settings["workspace"], self._settings["workspace_aliases"])
        namespaces.seal_root()
        # Branches count against their snapshot, so the host may have to raise this. The filter keeps cells from it.
        _set_limit(resource.RLIMIT_NPROC, most_tasks, is_final=not self._may_have_branches)
        scoped = self._landlock_version >= landlock.WITH_SCOPES
        if self._network and scoped:
            landlock.hide_abstract_sockets()
        for_branching = policy.rules_for_branching() if self._may_have_branches else []
        return for_branching + policy.rules(internet_sockets=True, unix_sockets=scoped or not self._network)

    def _use_landlock(self) -> list[seccomp.CallRule]:
        # The front opens terminals for commands. Workers and commands give this up, so the host's stay out of reach.
        terminals = [(Exposure(os.path.realpath(path), path), landlock.USE_DEVICE) for path in _TERMINALS]
        self._restrict_files([(Exposure("/proc", "/proc"), landlock.READ_FILE | landlock.READ_FOLDER), *terminals])
        unix_sockets = self._landlock_version >= landlock.WITH_UNIX_PATHS
        rules = policy.rules_without_namespaces()
        # With the network on, the keeper would have to wait for every connection to the internet too.
        if not unix_sockets and not self._network:
            rules += policy.supervised_unix_sockets()
        return rules + policy.rules(internet_sockets=self._network, unix_sockets=unix_sockets)

    def _restrict_files(self, extra: list[tuple[Exposure, int]]) -> None:
        files = [(each, landlock.WRITE if each.writable else landlock.READ) for each in self._exposures]
        devices = [(Exposure(path, path), landlock.USE_DEVICE) for path in view.DEVICES]
        quotas = [(Exposure(os.path.realpath(path), path), landlock.READ_FILE) for path in _CPU_QUOTAS]
        # Programs list a folder to find their configuration. This gives the names in it, not the content.
        folders = {os.path.dirname(path) for path in self._settings["configuration"]} - {"/etc"}
        listed = [(Exposure(os.path.realpath(path), path), landlock.READ_FOLDER) for path in folders]
        # A cell may have removed something of its own before a later worker starts.
        grants = [grant for grant in (*files, *listed, *devices, *quotas, *extra) if os.path.exists(grant[0].source)]
        landlock.restrict(grants, self._landlock_version)


def _volunteer_for_oom_kill() -> None:
    Path("/proc/self/oom_score_adj").write_text("1000")


def set_resource_limits(settings: Message) -> None:
    _set_limit(resource.RLIMIT_CORE, 0)
    _set_limit(resource.RLIMIT_NOFILE, settings["max_open_files"])
    _set_limit(resource.RLIMIT_FSIZE, settings["max_file_bytes"])


def _set_limit(kind: int, value: int, *, is_final: bool = True) -> None:
    ceiling = resource.getrlimit(kind)[1]
    value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    resource.setrlimit(kind, (value, value if is_final else ceiling))
