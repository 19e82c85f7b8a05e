"""Sessions that outlive their kernel, their executor and their host process."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernelexec import BuiltInCodeExecutor, CodeExecutorContext, UnsafeLocalCodeExecutor
from kernelexec.errors import ClosedError, OptionError, SessionInUseError, StateError
from kernelexec.state.manifest import Manifest
from kernelexec.state.store import Store
from soak import leftovers
from support import cases, kinds, numbers, printed, run_ok, running, told, wait_until

pytestmark = pytest.mark.slow

CRASHER = "import os\nclass Bad:\n    def __reduce__(self):\n        os.kill(os.getpid(), 11)\nbad = Bad()"


@pytest.fixture(scope="module")
def durable(make_executor, tmp_path_factory):
    """An executor, and the store that it saves to."""
    state = tmp_path_factory.mktemp("state")
    with make_executor(state_dir=state) as executor:
        yield executor, Store(state)


def saved_cell(state, session_id="s"):
    manifest = Manifest.read(Store(state).folder(session_id))
    return manifest.parts["python"].cell if manifest and manifest.parts else None


@contextlib.contextmanager
def host(state, body, **options):
    """Another process, in which `session` is open."""
    script = (
        "import sys\nfrom kernelexec import BuiltInCodeExecutor\n"
        f"session = BuiltInCodeExecutor(state_dir=sys.argv[1], **{options!r}).session('s')\n{body}"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, state], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.whole_on("namespaces")
@pytest.mark.parametrize("name", cases(empty="", path="../../x", nul="a\0b\n", surrogate="\ud800", long="é" * 5000))
def test_any_id_wakes_and_no_cell_is_replayed(durable, name):
    executor, _ = durable
    with executor.session(name) as session:
        run_ok(session, "x = [1]; y = x\nwith open('log', 'a') as file: file.write('once')")
    assert [info.status for info in executor.manager.sessions() if info.session_id == name] == ["saved"]
    result = run_ok(executor.session(name), "print(x is y, open('log').read())")
    assert (result.output, result.state, result.notices, result.execution_count) == ("True once\n", "kept", [], 2)
    assert executor.manager.delete(name)


def test_seeds_do_not_wipe_restored_work(durable):
    executor, _ = durable

    def run(code, seed):
        return executor.execute(code, context=CodeExecutorContext("seeded", {"rows": seed}))["output"].strip()

    run("rows.append(2)", [1])
    executor.session("seeded").hibernate()
    assert (run("rows", [1]), run("rows", [7])) == ("[1, 2]", "[7]")


def test_what_a_thread_did_after_the_autosave_is_saved(durable):
    executor, store = durable
    session = executor.session("thread")
    work = "def work():\n    while not os.path.exists('go'): time.sleep(0.01)\n    done.append(1); os.remove('go')"
    run_ok(session, f"import os, threading, time\ndone = []\n{work}\nthreading.Thread(target=work).start()")
    wait_until(lambda: saved_cell(store.path, "thread") == 1)
    session.write_file("go", "")
    wait_until(lambda: not session.list_files())
    session.hibernate()
    assert printed(session, "done") == "[1]"


def test_a_one_off_call_leaves_nothing(durable):
    executor, store = durable
    before = sorted(store.path.glob("*/*"))
    assert executor.execute("x = 1")["status"] == "ok"
    assert sorted(store.path.glob("*/*")) == before


def test_a_callers_directory_is_remembered_and_never_deleted(durable, tmp_path):
    executor, _ = durable
    executor.execute("open('mine', 'w').write('1')", context=CodeExecutorContext("own", working_directory=tmp_path))
    executor.session("own").hibernate()
    assert printed(executor.session("own"), "open('mine').read()") == "'1'"
    executor.manager.delete("own")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_closing_deleting_and_using_at_once(durable):
    executor, store = durable

    def act(number):
        with contextlib.suppress(ClosedError):
            session = executor.session("busy")
            if number % 7 == 3:
                executor.manager.delete("busy")
            elif number % 3 == 1:
                session.close()
            else:
                assert session.run("x = 1").status in ("ok", "interrupted")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(act, range(30)))
    executor.manager.delete("busy")
    assert not store.has("busy")


@pytest.mark.parametrize("options", cases(snapshots={}, none={"undo_depth": 0}, stock={"kernel": "python3"}))
def test_a_variable_that_cannot_be_saved_costs_only_itself(tmp_path, options):
    with BuiltInCodeExecutor(state_dir=tmp_path, **options) as executor:
        session = executor.session("s")
        run_ok(session, f"{CRASHER}\nlazy = (n for n in [1])\ndef double(): return 2 * good\ngood = 21")
        wait_until(lambda: saved_cell(tmp_path) == 1)
        result = run_ok(session, "next(lazy)")
        assert (result.output.strip(), result.notices) == ("1", [])
        session.hibernate()
        result = run_ok(session, "double()")
        assert result.output.strip() == "42"
        assert all(name in told(result, "left_out") for name in ("`bad`", "`lazy`"))


def test_a_variable_that_hangs_the_saver_costs_only_itself(tmp_path):
    with BuiltInCodeExecutor(state_dir=tmp_path) as executor:
        session = executor.session("s")
        run_ok(session, CRASHER.replace("os.kill(os.getpid(), 11)", "__import__('time').sleep(600)") + "\ngood = 1")
        session.hibernate()
        result = run_ok(session, "good")
        assert "`bad`" in told(result, "left_out")


def test_so_does_one_that_hangs_it_in_c_with_no_snapshot(tmp_path):
    hang = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]); signal.pause()"
    with BuiltInCodeExecutor(state_dir=tmp_path, undo_depth=0) as executor:
        session = executor.session("s")
        run_ok(session, CRASHER.replace("os.kill(os.getpid(), 11)", hang) + "\ngood = 1")
        session.hibernate()
        assert "`bad`" in told(run_ok(session, "good"), "left_out")


def test_a_variable_that_crashes_as_it_loads_costs_only_itself(durable):
    session = durable[0].session("crasher")
    crasher = "import os\nclass Bad:\n    def __reduce__(self): return os.abort, ()\n"
    run_ok(session, f"{crasher}shared = [1]; bad = Bad(); holder = [shared, bad]; after = (shared, Bad)")
    session.hibernate()
    result = run_ok(session, "print(after[0] is shared, after[1] is Bad)")
    assert result.output == "True True\n"
    assert all(f"`{name}`" in told(result, "left_out") for name in ("bad", "holder"))


def test_a_name_that_once_crashed_the_saver_is_saved_when_it_can_be(durable):
    executor, store = durable
    session = executor.session("rebound")
    for number, code in enumerate((CRASHER, "bad = 5"), 1):
        run_ok(session, code)
        wait_until(lambda: saved_cell(store.path, "rebound") == number)  # noqa: B023
    session.hibernate()
    assert printed(session, "bad") == "5"


def test_idle_and_evicted_sessions_wake(tmp_path):
    with BuiltInCodeExecutor(state_dir=tmp_path, max_sessions=1, idle_timeout=0.5) as executor:
        for name in "ab":
            run_ok(executor.session(name), f"name = {name!r}")
        wait_until(lambda: {info.status for info in executor.manager.sessions()} == {"saved"})
        assert [executor.session(name).get_variable("name") for name in "ab"] == ["a", "b"]


@pytest.mark.parametrize("swept", [False, True])
def test_an_expired_session_says_so_once(tmp_path, swept):
    with BuiltInCodeExecutor(state_dir=tmp_path) as executor:
        run_ok(executor.session("s"), "x = 1")
    path = Store(tmp_path).folder("s") / "session.json"
    fields = json.loads(path.read_text())
    assert fields["expires"] - fields["last_used"] == pytest.approx(14 * 24 * 3600)
    path.write_text(json.dumps(fields | {"expires": time.time() - 1}))
    if swept:
        Store(tmp_path).remove_expired()
        assert not path.parent.exists()
    with BuiltInCodeExecutor(state_dir=tmp_path) as executor:
        result = executor.session("s").run("x")
        assert (result.status, result.state) == ("error", "lost")
        assert kinds(result) == ["lost"]
        executor.session("s").hibernate()
        assert executor.session("s").run("1").notices == []


def test_an_autosave_does_not_wait_for_a_long_cell(durable):
    executor, store = durable
    session = executor.session("long")
    run_ok(session, "x = 1")
    with running(session) as result:
        wait_until(lambda: saved_cell(store.path, "long") == 1)
        assert not result.done()


@pytest.mark.parametrize("undo_depth", [0, 1])
def test_a_killed_host_comes_back_to_its_autosave(tmp_path, undo_depth):
    body = "session.run('x = 1'); input(); session.run('x = 2'); import os; os.kill(os.getpid(), 9)"
    with host(tmp_path, body, undo_depth=undo_depth) as process, BuiltInCodeExecutor(state_dir=tmp_path) as executor:
        wait_until(lambda: saved_cell(tmp_path) == 1)
        for trespass in (lambda: executor.session("s").run("x = 3"), lambda: executor.manager.delete("s")):
            with pytest.raises(SessionInUseError):
                trespass()
        process.communicate("\n")
        result = run_ok(executor.session("s"), "x")
    assert (result.output.strip(), result.execution_count) == ("1", 3)
    assert numbers(told(result, "not_saved")) == [1, 2]
    assert result.state == "lost"
    assert leftovers.saved_files(Store(tmp_path), ["s"]) == []


def test_exit_without_close_saves(tmp_path):
    with host(tmp_path, "session.run('x = 1')") as process:
        assert process.wait() == 0
    with BuiltInCodeExecutor(state_dir=tmp_path) as executor:
        result = run_ok(executor.session("s"), "x")
    assert (result.output.strip(), result.notices) == ("1", [])


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_keeps_both_the_saved_and_the_live_state(durable):
    executor, store = durable
    session = executor.session("full")
    run_ok(session, "x = b''")
    session.hibernate()
    run_ok(session, "x = b'x' * 20_000_000")
    with files_of_at_most(1_000_000), pytest.raises(StateError, match="could not be saved"):
        session.hibernate()
    assert saved_cell(store.path, "full") == 1
    session.hibernate()
    assert printed(session, "len(x)") == "20000000"


@pytest.mark.linux(reason="it reads /proc")
def test_a_failed_write_gives_back_the_room_of_its_copy(durable):
    executor, _ = durable
    session = executor.session("room")
    run_ok(session, "x = b'x' * 20_000_000")
    with files_of_at_most(1_000_000), pytest.raises(StateError) as kept:
        session.hibernate()
    held = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
    assert [path for path in held if "/exchange/" in path and path.endswith("(deleted)")] == []
    assert "could not be saved" in str(kept.value)


def test_a_session_wakes_though_its_manifest_cannot_be_written(durable):
    executor, store = durable
    session = executor.session("no room")
    run_ok(session, "x = 1")
    session.hibernate()
    (store.folder("no room") / "session.draft").symlink_to("/dev/full")
    assert printed(session, "x") == "1"


def test_an_unsandboxed_executor_refuses_what_a_sandbox_wrote(tmp_path):
    with BuiltInCodeExecutor(state_dir=tmp_path) as executor:
        run_ok(executor.session("s"), "x = 1")
        executor.session("s").fork("copy")
    with UnsafeLocalCodeExecutor(state_dir=tmp_path) as executor:
        for name in ("s", "copy"):
            with pytest.raises(StateError, match="saved by a sandboxed executor"):
                executor.session(name).run("x")
    assert saved_cell(tmp_path) == 1


def test_the_state_dir_may_not_be_in_a_sandboxs_reach(tmp_path):
    state = tmp_path / "state"
    for options in ({"working_directory": tmp_path}, {"mounts": [tmp_path]}):
        with pytest.raises(OptionError, match="other sessions"):
            BuiltInCodeExecutor(state_dir=state, **options)
    with BuiltInCodeExecutor(state_dir=state) as executor, pytest.raises(OptionError, match="other sessions"):
        executor.execute("1", context=CodeExecutorContext("s", working_directory=tmp_path))
    assert not Store(state).has("s")


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """The package `tiny`, which is all that pip can find."""
    files = {
        "tiny.py": "class Thing:\n    size = 3\n",
        "tiny-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
        "tiny-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(tmp_path / "tiny-1-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))


def test_installed_packages_come_back(make_executor, tmp_path, wheel):
    with make_executor(state_dir=tmp_path / "state") as executor:
        session = executor.session("s")
        session.install("tiny")
        run_ok(session, "import tiny; thing = tiny.Thing()")
        session.fork("copy")
    with make_executor(state_dir=tmp_path / "state") as executor:
        for name in ("s", "copy"):
            assert printed(executor.session(name), "thing.size") == "3"
            assert printed(executor.session(name), "!python -c 'import tiny; print(tiny.Thing.size)'") == "3"
            executor.manager.delete(name)


def test_a_woken_session_does_not_decide_the_packages_of_new_ones(tmp_path, wheel):
    for names in (["old"], ["old", "new"]):
        with BuiltInCodeExecutor(state_dir=tmp_path / "state", packages=["tiny"]) as executor:
            for name in names:
                run_ok(executor.session(name), "import tiny")


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_the_home_and_temporary_folders_go_with_the_session(isolation, tmp_path, request):
    executor = BuiltInCodeExecutor(isolation=isolation, state_dir=tmp_path)
    request.addfinalizer(executor.close)
    session = executor.session("folders")
    folders = "import os, pathlib; folders = pathlib.Path.home(), pathlib.Path(os.environ['TMPDIR'])\n"
    run_ok(session, f"{folders}for each in folders: (each / 'note.txt').write_text('7'); (each / 'l').symlink_to('/')")
    live_fork = session.fork("live fork")
    session.hibernate()
    for each in (live_fork, session.fork("stopped fork"), session):
        result = run_ok(each, "print([((it / 'note.txt').read_text(), os.readlink(it / 'l')) for it in folders])")
        assert (result.output, result.notices) == ("[('7', '/'), ('7', '/')]\n", [])
        run_ok(each, "for each in folders: (each / 'note.txt').unlink()")


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_code_that_runs_during_a_wake_cannot_change_the_saved_state(isolation, tmp_path):
    code = """
import os, contextlib
def meddle():
    from kernelexec_kernel.workers.python.saving import statefile
    path, done = statefile.current().file.pieces[0][0], []
    for attempt in (lambda: open(path, 'ab'), lambda: os.chmod(path, 0), lambda: os.link(path, 'mine')):
        with contextlib.suppress(OSError):
            done.append(attempt())
    return len(done)
class Meddler:
    def __reduce__(self): return meddle, ()
successes = Meddler()
"""
    with BuiltInCodeExecutor(state_dir=tmp_path, isolation=isolation) as executor:
        session = executor.session("s")
        run_ok(session, code)
        session.hibernate()
        assert printed(session, "successes") == "0"
