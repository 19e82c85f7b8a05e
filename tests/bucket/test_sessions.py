"""Executors that share nothing but a bucket. Each has a line of its own to it."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bucket.lines import Line
from kernelexec import (
    BuiltInCodeExecutor,
    CodeExecutorContext,
    SessionExistsError,
    SessionInUseError,
    StateError,
    UnsafeLocalCodeExecutor,
    UnsupportedError,
    background,
)
from kernelexec.session import saving, uploader
from kernelexec.state.bucket import Bucket, leases, objects, store
from kernelexec.state.saved import file_name
from soak.fleet.services import SECRET_KEY
from support import kinds, numbers, printed, run_ok, running, told, wait_until

pytestmark = [pytest.mark.isolated, pytest.mark.slow]

LARGE = "import os; large = os.urandom(24 << 20); open('large', 'wb').write(os.urandom(24 << 20)); turn = 0"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(saving, "AUTOSAVE_SECONDS", 0.05)
    monkeypatch.setattr(saving, "_PAUSE_PER_SECOND_OF_SAVING", 0)
    monkeypatch.setattr(uploader, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(uploader, "_CONFIRM_SECONDS", 120)
    monkeypatch.setattr(leases, "POLL_SECONDS", 0.2)
    monkeypatch.setattr(store, "PATIENCE_SECONDS", 120)


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 3)


@pytest.fixture
def host(url, monkeypatch):
    def make(kind=BuiltInCodeExecutor, **options):
        line = stack.enter_context(contextlib.closing(Line()))
        monkeypatch.setenv("AWS_ENDPOINT_URL", line.url)
        executor = stack.enter_context(kind(state_dir=url, preload=[], **options))
        executor.line = line
        return executor

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def record(s3, prefix):
    return lambda session_id="s": json.loads(bytes(s3.get(f"{prefix}/sessions/{file_name(session_id)}").bytes()))


@pytest.fixture
def data(s3, prefix):
    return lambda: {each["path"]: each["size"] for each in s3.list(f"{prefix}/data").collect()}


@pytest.fixture
def uploaded(s3, prefix, record):
    """Waits until the bucket has a session's variables as they were after a cell."""

    def has(cell, session_id):
        with contextlib.suppress(FileNotFoundError, KeyError):
            name = f"{prefix}/data/{file_name(session_id)}/{record(session_id)['index']}"
            index = json.loads(bytes(s3.get(name).bytes()))
            packs = (s3.get(f"{name.rpartition('/')[0]}/{it}") for file, it in index["objects"].items() if "-" in file)
            return any(f'"cell":{cell},"seeds"'.encode() in bytes(each.bytes()) for each in packs)

    return lambda cell, session_id="s": wait_until(lambda: has(cell, session_id))


def is_write(request):
    return request.command == "PUT"


def is_write_of_record(request):
    return is_write(request) and request.path.split("/")[3] == "sessions"


def test_another_host_goes_on_with_all_of_a_session(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "../s \udc80é"
    with host() as first:
        session = first.session(name, env={"COLOUR": "teal"})
        session.write_file("in.csv", "a\n1\n")
        run_ok(session, "import os, tempfile; x = len(open('in.csv').read()); os.symlink('in.csv', 'link')")
        session.checkpoint("start")
        run_ok(session, "x += 1; open('/tmp/t', 'w').write('t'); open(os.path.expanduser('~/h'), 'w').write('h')")
        run_ok(session, "kept=yes", language="bash")
        run_ok(session, "import atexit; atexit.register(lambda: open('last', 'w').close()); g = (n for n in [1])")
    second = host()
    assert [(each.session_id, each.status, each.execution_count) for each in second.manager.sessions()] == [
        (name, "saved", 4)
    ]
    session = second.session(name)
    code = "print(x, os.environ['COLOUR'], sorted(os.listdir()), open('/tmp/t').read(), open('/tmp/home/h').read())"
    result = run_ok(session, code)
    assert (result.output, result.state, result.execution_count) == (
        "5 teal ['in.csv', 'last', 'link'] t h\n",
        "kept",
        5,
    )
    assert "`g`" in told(result, "left_out")
    assert printed(session, "echo $kept", language="bash") == "yes"
    assert session.script(variable="x").inputs == ["in.csv"]
    session.restore("start")
    assert printed(session, "x, os.readlink('link')") == "(4, 'in.csv')"
    assert not os.listdir(tmp_path)


def test_a_program_that_just_ends_leaves_its_sessions_whole(host, url):
    program = f"import kernelexec; executor = kernelexec.BuiltInCodeExecutor(state_dir={url!r}, preload=[])"
    done = subprocess.run([sys.executable, "-c", f"{program}; executor.session('s').run('x = 1')"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    result = run_ok(host().session("s"), "x")
    assert (result.output, result.state) == ("1\n", "kept")


def test_only_what_changed_travels_and_nothing_old_stays(host, uploaded, data):
    first = host()
    run_ok(session := first.session("s"), LARGE)
    uploaded(1)
    before = first.line.sent
    for cell in (2, 3):
        run_ok(session, "turn += 1")
        uploaded(cell)
    session.checkpoint("same")
    session.fork("fork").close()
    session.close()
    assert first.line.sent - before < 2**20

    second = host()
    assert printed(second.session("fork"), "turn, len(large) >> 20, os.path.getsize('large') >> 20") == "(2, 24, 24)"
    second.session("fork").close()
    assert second.line.sent < 2**20
    assert second.manager.delete("fork") and not second.manager.delete("fork")
    with second.session("s") as session:
        session.drop_checkpoint("same")
        run_ok(session, "del large; os.remove('large')")
    assert 0 < sum(data().values()) < 2**20
    assert first.manager.delete("s")
    assert (data(), first.manager.sessions()) == ({}, [])
    assert printed(first.session("s"), "'turn' in dir()") == "False"


def test_a_session_moves_to_the_host_that_is_called(host):
    sessions = [host().session("s"), host().session("s")]
    run_ok(sessions[0], "x = 0; open('f', 'w').write('text')")
    assert sessions[1].read_file("f") == b"text"
    for turn in range(1, 4):
        result = run_ok(sessions[turn % 2 - 1], "x += 1; x")
        assert (result.output, result.state, result.notices) == (f"{turn}\n", "kept", [])


def test_a_busy_session_stays_where_it_is(host, monkeypatch):
    mine, theirs = host().session("s"), host().session("s")
    run_ok(mine, "x = 1")
    with running(mine), monkeypatch.context() as patch:
        patch.setattr(store, "PATIENCE_SECONDS", 1.5)
        with pytest.raises(SessionInUseError, match="busy on another host"):
            theirs.run("x = 2")
    assert printed(theirs, "x") == "1"


def test_hosts_that_all_want_a_session_get_it_one_at_a_time(host):
    def add(executor):
        return [printed(executor.session("s"), "n = globals().get('n', 0) + 1; n") for _ in range(2)]

    with ThreadPoolExecutor(3) as pool:
        answers = [each for found in pool.map(add, [host() for _ in range(3)]) for each in found]
    assert sorted(answers) == list("123456")


@pytest.mark.parametrize("call", ["run", "hibernate", "end"])
def test_a_host_that_was_cut_off_cannot_overwrite_its_successor(host, short_leases, uploaded, call):
    first, second = host(), host()
    run_ok(old := first.session("s"), "x = 'saved'; open('f', 'w').write('saved')")
    uploaded(1)
    with first.line.failing("cut"):
        run_ok(old, "x = 'cut off'; open('f', 'w').write('cut off')")
        result = run_ok(new := second.session("s"), "print(x, open('f').read()); x = 'successor'")
        assert (result.output, result.state, numbers(told(result, "not_saved"))) == ("saved saved\n", "lost", [1, 1])
        new.hibernate()
        result = run_ok(old, "x")
        assert result.output == "'cut off'\n" and "only up to cell 1" in told(result, "not_saved")
    if call == "end":
        first.close()
    else:
        with pytest.raises(SessionInUseError, match="taken the session over"):
            old.run("x = 'late'") if call == "run" else old.hibernate()
        result = run_ok(old, "x")
        assert (result.output, result.state, kinds(result)) == ("'successor'\n", "lost", ["lost"])
    assert printed(new, "x, open('f').read()") == "('successor', 'saved')"


def test_a_host_that_dies_before_its_first_upload_is_reported(host, short_leases):
    first = host()
    with first.line.failing("cut", lambda request: "/data/" in request.path):
        run_ok(first.session("s"), "x = 1")
        first.line.fault = lambda request: "cut"
        result = run_ok(host().session("s"), "'x' in dir()")
    assert (result.output, result.state, kinds(result)) == ("False\n", "lost", ["not_saved"])


@pytest.mark.parametrize(("fault", "reason"), [("cut", "cannot be used"), ("full", "QuotaExceeded")])
def test_a_bucket_that_fails_stops_no_live_session_and_loses_nothing(host, uploaded, fault, reason):
    first = host(max_sessions=1)
    run_ok(other := first.session("other"), "y = 1")
    run_ok(session := first.session("s"), "import os; x = 1")
    uploaded(1)
    with first.line.failing(fault, is_write):
        run_ok(session, "x = 2; pid = os.getpid(); g = (n for n in [7])")
        wait_until(lambda: reason in told(run_ok(session, "pass"), "not_saved"))
        for refused in (session.hibernate, first.session("s").close, lambda: first.session("new").run("1")):
            with pytest.raises(StateError, match=reason) as raised:
                refused()
            assert "made-up" not in str(raised.value)
        assert printed(session, "next(g)") == "7"
        assert printed(other, "y += 1; y") == "2"  # Each evicts the other, which needs no bucket.
        count = run_ok(session, "x += 1").execution_count
    uploaded(count)
    second = host()
    assert [printed(second.session(name), code) for name, code in (("s", "x"), ("other", "y"))] == ["3", "2"]


def test_a_silent_bucket_holds_up_no_cell(host, uploaded, monkeypatch):
    first = host()
    run_ok(session := first.session("s"), "x = 1")
    uploaded(1)
    monkeypatch.setattr(objects.Objects.put, "__defaults__", (1,))
    monkeypatch.setattr("kernelexec.state.bucket.session.TRANSFER_SECONDS", 1)
    with first.line.failing("silence", is_write):
        wait_until(lambda: "did not answer within 1 s" in told(run_ok(session, "x = 2"), "not_saved"))
    monkeypatch.undo()
    session.hibernate()
    assert printed(session, "x") == "2"


@pytest.mark.parametrize("lost", [0, 1], ids=["upload", "release"])
def test_a_write_whose_reply_is_lost_is_not_taken_for_another_hosts(host, monkeypatch, lost):
    monkeypatch.setattr(saving, "AUTOSAVE_SECONDS", 600)
    first, writes = host(), itertools.count()
    run_ok(session := first.session("s"), "x = 1")
    with (
        first.line.failing("lost reply", lambda request: is_write_of_record(request) and next(writes) == lost),
        contextlib.suppress(StateError),  # The store's client may try again by itself.
    ):
        session.hibernate()
    assert next(writes) > lost
    for each in (session, host().session("s")):
        result = run_ok(each, "x += 1")
        assert (result.state, result.notices) == ("kept", [])
    assert printed(session, "x") == "3"


def test_a_session_that_was_deleted_out_of_reach_can_be_taken(host, uploaded):
    first = host()
    run_ok(first.session("other"), "1")  # So that its lease goes on.
    run_ok(first.session("s"), "x = 1")
    uploaded(1)
    with first.line.failing("full", is_write_of_record), pytest.raises(StateError, match="QuotaExceeded"):
        first.manager.delete("s")
    assert host().manager.delete("s")


def test_a_store_that_ignores_conditions_is_refused(host, s3, prefix):
    executor = host()
    with executor.line.failing("no conditions"):
        for call in (executor.manager.warm_up, lambda: executor.session("s").run("1")):
            with pytest.raises(UnsupportedError, match="conditional writes"):
                call()
    assert not s3.list(f"{prefix}/sessions").collect()


def test_a_wrong_key_is_named(host, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StateError, match=r"s3://sessions/.*SignatureDoesNotMatch"):
        host().session("s").run("1")


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_credentials_do_not_reach_a_sandbox(host, isolation):
    session = host(isolation=isolation).session("s")
    session.run("1")
    session.hibernate()
    seen = session.command("env; cat /proc/*/environ; grep -r made-up . ~ $TMPDIR").stdout.decode()
    seen += printed(session, "import os; dict(os.environ)")
    assert "PATH" in seen and "AWS_" not in seen and SECRET_KEY not in seen


def test_what_a_sandbox_saved_is_not_opened_without_one(host):
    run_ok(session := host().session("s"), "x = 1")
    session.hibernate()
    with pytest.raises(StateError, match="sandboxed"):
        host(UnsafeLocalCodeExecutor).session("s").run("x")
    result = run_ok(session, "x")
    assert (result.output, result.state) == ("1\n", "kept")


def test_a_fork_needs_an_id_that_no_host_has(host):
    first, second = host(), host()
    run_ok(first.session("taken"), "x = 1")
    run_ok(session := second.session("s"), "x = 2")
    with pytest.raises(SessionExistsError):
        session.fork_many(["free", "taken"])
    assert {each.session_id for each in first.manager.sessions()} == {"s", "taken"}
    assert printed(second.session("taken"), "x") == "1"


def test_seeds_reach_a_session_that_is_only_in_the_bucket(host):
    run_ok(session := host().session("s"), "x = 1")
    session.hibernate()
    second = host()
    context = CodeExecutorContext("s", {"y": 2})
    assert second.execute("x + y", context=context)["output"] == "3\n"


@pytest.mark.parametrize("part", ["record", "index", "chunk"])
def test_damage_is_named_and_can_be_deleted(host, s3, prefix, record, data, part):
    executor = host()
    run_ok(session := executor.session("s"), "x = 1")
    session.hibernate()
    index = f"{prefix}/data/{file_name('s')}/{record()['index']}"
    if part == "chunk":
        s3.delete(next(path for path in data() if path != index))
    else:
        s3.put(index if part == "index" else f"{prefix}/sessions/{file_name('s')}", b"{")
    with pytest.raises(StateError, match=r"damaged: s3://.*Delete the session"):
        session.run("x")
    assert executor.manager.delete("s") and not data()


def test_variables_that_a_restart_sets_aside_stay_as_a_checkpoint(host):
    run_ok(session := host().session("s"), "x = 1")
    session.hibernate()
    with host().session("s") as restarted:
        restarted.restart()
    (aside,) = session.checkpoints()
    assert printed(session, "'x' in dir()") == "False"
    session.restore(aside.name)
    assert printed(session, "x") == "1"


def test_an_idle_session_is_left_to_the_bucket(host, record):
    run_ok((executor := host(idle_timeout=0.2)).session("s"), "x = 1")
    wait_until(lambda: record()["status"] == "saved")
    wait_until(lambda: [each.status for each in executor.manager.sessions()] == ["saved"])


def test_expired_sessions_and_what_dead_hosts_left_are_swept(host, url, s3, prefix, data, monkeypatch):
    async def sweep():
        bucket = Bucket(url, lambda session_id: None)
        await bucket.sweep(0)
        await bucket.close()

    def names(folder):
        return {each["path"].split("/")[2] for each in s3.list(f"{prefix}/{folder}").collect()}

    lasting, brief = host(), host(ttl=3)
    run_ok(lasting.session("live"), "x = 1")
    for executor, name in ((lasting, "saved"), (lasting, "deleted"), (brief, "swept"), (brief, "opened")):
        with executor.session(name) as session:
            run_ok(session, "x = 1")
    lasting.manager.delete("deleted")
    s3.put(f"{prefix}/data/{file_name('orphan')}/00", b"x")
    s3.put(f"{prefix}/requests/00/00", b"")
    wait_until(lambda: {each.session_id for each in lasting.manager.sessions()} == {"live", "saved"})
    assert "expired" in told(run_ok(lasting.session("opened"), "pass"), "lost")
    lasting.manager.delete("opened")

    monkeypatch.setattr(store, "MARK_SECONDS", 0)
    for _ in range(2):  # The first leaves a mark for the orphan.
        background.submit(sweep()).result()
    assert names("data") == set(map(file_name, ["live", "saved"])) and not names("requests")
    assert names("sessions") == set(map(file_name, ["live", "saved", "swept"]))
    result = run_ok(lasting.session("swept"), "'x' in dir()")
    assert (result.output, result.state, kinds(result)) == ("False\n", "lost", ["lost"])
    assert printed(lasting.session("live"), "x") == printed(lasting.session("saved"), "x") == "1"
