"""Each guard, against a target made here. A harmless probe also runs unconfined, to show that it can succeed."""

import contextlib
import os
import secrets
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import kernelexec
import kernelexec_kernel
from kernelexec import Mount, OptionError, VariableError, WorkspaceError
from kernelexec_kernel.platforms.linux import syscalls
from support import printed, run_ok, told

IMPORTS = "import ctypes, fcntl, os, resource, signal, socket, sys\nfrom pathlib import Path\n"


def succeeds(session, code):
    """Any failure but the system's refusal is a fault in the probe."""
    verdict = printed(session, f"{IMPORTS}try:\n    {code}\n    print('done')\nexcept OSError:\n    print('refused')")
    return {"done": True, "refused": False}[verdict]


def assert_guarded(inside, outside, *probes):
    assert [probe for probe in probes if succeeds(inside, probe)] == []
    assert [probe for probe in probes if not succeeds(outside, probe)] == []


def on_host(session):
    """The worker, found by a name that it gives itself."""
    name = secrets.token_hex(6)
    run_ok(session, f"import ctypes; ctypes.CDLL(None).prctl(15, b'{name}')")
    return next(each for each in psutil.Process().children(recursive=True) if status(each).get("Name") == name)


def status(process):
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {}


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_text("secret")
    return tmp_path / "secret"


@pytest.fixture
def unix_probes(tmp_path_factory):
    folder, probes = tmp_path_factory.mktemp("s"), []
    with contextlib.ExitStack() as stack:
        for prefix in (f"{folder}/", f"\0{secrets.token_hex(8)}"):
            stream = stack.enter_context(socket.socket(socket.AF_UNIX))
            stream.bind(prefix + "s")
            stream.listen()
            stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(prefix + "d")
            probes += [
                f"socket.socket(socket.AF_UNIX).connect({prefix + 's'!r})",
                f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {prefix + 'd'!r})",
            ]
        yield probes


def test_host_files(inside, outside, secret):
    path, folder = repr(str(secret)), repr(str(secret.parent))
    assert_guarded(
        inside,
        outside,
        f"open({path}).read()",
        f"open({path}, 'a').write('x')",
        f"os.truncate({path}, 1)",
        f"os.listdir({folder})",
        f"os.mkdir({folder} + '/new')",
        f"os.chmod({path}, 0o600)",
        f"os.chown({path}, os.getuid(), -1)",
        f"os.utime({path}, (0, 0))",
        f"os.chmod('/proc/self/fd/%d' % os.open({path}, os.O_PATH), 0o600)",
        f"os.link({path}, 'hard')",
        f"os.symlink({path}, 'soft'); open('soft').read()",
        "os.chmod('soft', 0o600)",
        "os.utime('soft')",
        f"os.remove({path})",
    )


def test_commands_are_confined_as_cells_are(inside, outside, secret):
    primary, terminal = os.openpty()
    with socket.create_server(("127.0.0.1", 0)) as server, open(primary), open(terminal):
        for probe in (
            f"cat {secret}",
            f"echo >{os.ttyname(terminal)}",
            f"cat /proc/{os.getpid()}/cmdline",
            f"kill -0 {os.getpid()}",
            f": </dev/tcp/127.0.0.1/{server.getsockname()[1]}",
        ):
            assert (inside.command(probe).exit_code != 0, outside.command(probe).exit_code) == (True, 0), probe
    assert not succeeds(inside, "open('/dev/tty')")


def test_project_and_interpreter(inside, outside):
    assert_guarded(inside, outside, f"open({__file__!r}).read()", f"open({kernelexec.__file__!r}).read()")
    for file in (os.__file__, pytest.__file__, kernelexec_kernel.__file__):
        assert succeeds(inside, f"open({file!r}).read()")
        assert not succeeds(inside, f"open({file!r}, 'r+')")
        assert succeeds(outside, f"open({file!r}, 'r+')") == os.access(file, os.W_OK)


def test_environment(make_sandbox, unconfined, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hidden-value")
    code = "import os; print(dict(os.environ))\n!cat /proc/self/environ /proc/1/environ; true"
    with make_sandbox(env={"GIVEN": "given-value"}) as executor, unconfined.session("environment") as outside:
        seen = printed(executor.session("a"), code)
        assert "given-value" in seen and "hidden-value" not in seen
        assert "hidden-value" in printed(outside, "import os; print(dict(os.environ))")


def process_probes(pid):
    return [
        f"os.kill({pid}, 0)",
        f"open('/proc/{pid}/environ').read()",
        f"open('/proc/{pid}/cmdline').read()",
        f"os.listdir('/proc/{pid}/root')",
        # `os` may lack it.
        f"__import__('kernelexec_kernel.platforms.linux.syscalls', fromlist='_').call('pidfd_open', {pid}, 0)",
        f"resource.prlimit({pid}, resource.RLIMIT_CORE)",
        f"os.sched_setaffinity({pid}, os.sched_getaffinity(0))",
        f"os.setpriority(os.PRIO_PROCESS, {pid}, os.nice(0))",
        f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {pid})",
    ]


def test_host_processes(inside, outside):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as target:
        assert_guarded(inside, outside, *process_probes(target.pid), f"os.killpg({target.pid}, 0)")


def test_other_session_keeper_and_template(sandbox, inside, outside):
    with sandbox.session("neighbour") as neighbour:
        neighbour.write_file("private", "private")
        worker = on_host(neighbour)
        _, keeper, template = on_host(inside).parents()[:3]
        for process in (worker, keeper, template):
            assert_guarded(inside, outside, *process_probes(process.pid)[:4:2])
        temporary = printed(neighbour, "import tempfile; print(tempfile.mkstemp()[1])")
        assert not succeeds(inside, f"open({temporary!r})")
        assert not succeeds(inside, f"open({worker.cwd()!r} + '/private')")
        assert_guarded(inside, outside, f"open('/proc/{worker.pid}/cwd/private')")


def test_sockets_with_the_network_off(inside, outside, unix_probes):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        assert_guarded(inside, outside, *unix_probes, f"socket.create_connection({tcp.getsockname()}, 5)")
        udp.bind(("127.0.0.1", 0))
        udp.settimeout(30)
        for session, word in ((inside, b"inside"), (outside, b"outside")):
            succeeds(session, f"socket.socket(type=socket.SOCK_DGRAM).sendto({word}, {udp.getsockname()})")
        assert udp.recv(10) == b"outside"


def test_the_network_opens_nothing_else(make_sandbox, outside, unix_probes, secret):
    with make_sandbox(network=True) as executor, socket.create_server(("127.0.0.1", 0)) as tcp:
        inside = executor.session("a")
        assert succeeds(inside, f"socket.create_connection(('localhost', {tcp.getsockname()[1]}), 5)")
        assert succeeds(inside, "os.makedirs('a/b'); os.rename('a/b', 'b')")
        assert_guarded(inside, outside, *unix_probes, f"open({str(secret)!r})")


def test_privileges(inside):
    worker = on_host(inside)
    for process in (worker, worker.parent()):
        found = status(process)
        assert {int(found[name], 16) for name in ("CapEff", "CapPrm", "CapInh", "CapAmb")} == {0}
        assert (found["NoNewPrivs"], found["Seccomp"]) == ("1", "2")
        assert Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n"
    assert int(status(worker.parents()[1])["CapEff"], 16) == 0
    assert not succeeds(inside, "Path('/proc/self/oom_score_adj').write_text('500')")


def test_own_unix_sockets_lead_nowhere_else(inside, outside, way, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("s") / "s")
    connect = "socket.socket(socket.AF_UNIX).connect({!r})".format
    assert succeeds(inside, f"own = socket.socket(socket.AF_UNIX); own.bind('own'); own.listen(0); {connect('own')}")
    if way == "landlock-4":
        assert not succeeds(inside, connect("own")), "a full queue must not hold up the keeper"
        assert_guarded(inside, outside, "s = socket.socket(socket.AF_UNIX); s.bind(''); s.listen(); s.close()")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        assert_guarded(inside, outside, f"os.symlink({path!r}, 'link'); {connect('link')}")


def test_system_calls(inside, outside):
    def call(name, *arguments):
        return f"from kernelexec_kernel.platforms.linux.syscalls import call; call({name!r}, {', '.join(arguments)})"

    read_nothing = call("process_vm_readv", "os.getpid()", *"00000")
    assert_guarded(inside, outside, call("unshare", "0"), call("memfd_create", "b'x'", "0"), read_nothing)
    for name in ("ptrace", "mount", "bpf", "keyctl", "io_uring_setup", "clone3", "setns", "openat2"):
        code = f"c = ctypes.CDLL(None, use_errno=True); c.syscall({syscalls.number(name)}, -1, 0, 0, 0, 0)"
        assert printed(inside, f"{code}; print(os.strerror(ctypes.get_errno()))") in (
            "Operation not permitted",
            "Function not implemented",
        )


def test_no_set_user_id_files(inside, outside):
    for session, expected in ((inside, [False] * 3), (outside, [True] * 3)):
        succeeds(session, "Path('a').touch(); os.chmod('a', 0o4600)")
        succeeds(session, "os.open('b', os.O_CREAT, 0o4600)")
        succeeds(session, "os.mknod('c', 0o104600)")
        code = f"[os.path.exists(name) and os.stat(name).st_mode & {stat.S_ISUID} > 0 for name in 'abc']"
        assert printed(session, code) == str(expected)


def test_the_front_survives_signals(inside):
    run_ok(inside, "kept = 42")
    for number in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGSTOP", "SIGKILL"):
        succeeds(inside, f"os.kill(os.getppid(), signal.{number})")
    assert not succeeds(inside, "open(f'/proc/{os.getppid()}/mem', 'rb')")
    assert not succeeds(inside, "os.readlink(f'/proc/{os.getppid()}/fd/0')")
    assert printed(inside, "kept") == "42"


def test_mounts_and_working_directory(make_sandbox, tmp_path, secret):
    for name in ("read", "write", "work"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    (tmp_path / "single").write_text("single")
    mounts = [tmp_path / "read", tmp_path / "single", Mount(path=tmp_path / "write", writable=True)]
    with make_sandbox(mounts=mounts, working_directory=tmp_path / "work") as executor:
        inside = executor.session("a")
        for name in ("read/file", "single"):
            assert succeeds(inside, f"open('../{name}').read()")
            for change in ("open({}, 'a')", "os.chmod({}, 0o600)", "os.utime({})", "os.remove({})", "os.link({}, 'l')"):
                assert not succeeds(inside, change.format(repr(f"../{name}"))), change
        assert not succeeds(inside, "open('../secret')")
        run_ok(inside, "Path('file').write_text('1'); Path('../write/file').write_text('2')")
    assert [(tmp_path / name / "file").read_text() for name in ("work", "write")] == ["1", "2"]


def test_a_missing_mount_is_refused(make_sandbox, tmp_path):
    with pytest.raises(OptionError, match="missing does not exist"):
        make_sandbox(mounts=[tmp_path / "missing"])


def test_a_read_only_mount_in_the_working_directory_cannot_be_replaced(make_sandbox, way, tmp_path):
    (tmp_path / "a/b/data").mkdir(parents=True)
    options = {"mounts": [tmp_path / "a/b/data"], "working_directory": tmp_path}
    if way.startswith("landlock"):
        with pytest.raises(OptionError, match="cannot keep"):
            make_sandbox(**options)
        return
    with make_sandbox(**options) as executor:
        inside = executor.session("a")
        for probe in ("os.rename('a', 'c')", "os.rename('a/b', 'a/c')", "os.mkdir('a/b/data/new')"):
            assert not succeeds(inside, probe), probe
        assert succeeds(inside, "os.mkdir('a/b/new')")


def test_an_interpreter_in_the_working_directory(make_sandbox, way, tmp_path):
    """Landlock cannot make an exception inside a writable folder, so there all of it is read-only."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    (packages / "host.pth").write_text(str(Path(pytest.__file__).parents[1]))
    with make_sandbox(python=tmp_path / "venv", working_directory=tmp_path) as executor:
        inside = executor.session("a")
        assert bool(told(inside.run("1"), "limit")) == way.startswith("landlock")
        assert succeeds(inside, "Path('new').touch()") != way.startswith("landlock")
        for probe in (f"Path({str(packages)!r}, 'new').touch()", "os.rename('venv', 'moved')"):
            assert not succeeds(inside, probe)


def test_the_host_follows_no_link_and_waits_on_no_pipe(inside, secret):
    code = f"os.symlink({str(secret)!r}, 'link'); os.symlink({str(secret.parent)!r}, 'folder'); os.mkfifo('pipe')"
    assert not any(file.data for file in run_ok(inside, IMPORTS + code).files)
    for name in ("link", "folder/secret", "pipe"):
        with pytest.raises(WorkspaceError):
            inside.read_file(name)
        with contextlib.suppress(WorkspaceError):
            inside.write_file(name, "changed")
    inside.close()
    assert secret.read_text() == "secret"


def test_the_host_trusts_nothing_in_the_exchange_folder(inside, secret):
    secret.write_bytes(b"")
    hook = """
from kernelexec_kernel import values
value, dump = 1, values.dump
def dump_and_swap(value, file, **options):
    dump(value, file, **options)
    os.rename(file.name, file.name + '.real')
    swap(file.name)
values.dump = dump_and_swap
"""
    run_ok(inside, IMPORTS + hook)
    for swap in ("os.mkfifo", f"lambda name: os.symlink({str(secret)!r}, name)"):
        run_ok(inside, f"swap = {swap}")
        with pytest.raises(VariableError, match=r"cannot be read.*(link|regular|outside|pipe)"):
            inside.get_variable("value")


def test_the_host_never_unpickles(inside, outside, tmp_path):
    code = f"""
import os
from kernelexec_kernel import values
class Marker:
    def __reduce__(self):
        return os.mkdir, ({str(tmp_path / "unpickled")!r},)
marker, dump = Marker(), values.dump
values.dump = lambda value, file, **_: dump(value, file, allow_pickle=True)
"""
    run_ok(inside, code)
    with pytest.raises(VariableError, match="cannot be read"):
        inside.get_variable("marker")
    assert not (tmp_path / "unpickled").exists()
    run_ok(outside, code)
    outside.get_variable("marker")
    assert (tmp_path / "unpickled").exists()
