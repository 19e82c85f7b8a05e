"""`Session.fork`."""

import uuid

import pytest

from kernelexec import BuiltInCodeExecutor, CodeExecutorContext
from kernelexec.errors import LimitError, SessionExistsError
from support import cases, printed, run_ok, told

pytestmark = pytest.mark.slow


def test_a_fork_is_independent(session, request):
    run_ok(session, "rows = [1]; same = rows; lazy = (n for n in [5])\ndef total(): return sum(rows)")
    session.write_file("data/a.txt", "old")
    with session.fork(uuid.uuid4().hex) as fork:
        result = run_ok(fork, "same.append(2); open('data/a.txt', 'w').write('new'); total()")
        assert (result.output.strip(), result.execution_count) == ("3", 2)
        is_branch = "namespaces" in request.node.name
        assert ("`lazy`" in told(result, "left_out")) != is_branch
        assert printed(session, "print(total(), next(lazy), open('data/a.txt').read())") == "1 5 old"
        fork.undo()
        assert (fork.get_variable("rows"), fork.read_file("data/a.txt")) == ([1], b"old")


def test_a_taken_id_is_refused(executor, session):
    run_ok(session, "x = 1")
    with executor.session(uuid.uuid4().hex) as other:
        for source in (session, other):
            with pytest.raises(SessionExistsError):
                source.fork(session.session_id)
    assert printed(session, "x") == "1"


def test_a_failed_fork_leaves_its_id_free(session):
    name = uuid.uuid4().hex
    run_ok(session, "import os, shutil; os.makedirs('d/' * 70)")
    with pytest.raises(LimitError, match="nested"):
        session.fork(name)
    run_ok(session, "shutil.rmtree('d'); x = 1")
    with session.fork(name) as fork:
        assert printed(fork, "x") == "1"


def test_a_fork_copies_a_callers_directory_and_knows_the_seeds(executor, tmp_path):
    name = uuid.uuid4().hex
    (tmp_path / "a").write_text("mine")
    executor.execute("rows.append(2)", context=CodeExecutorContext(name, {"rows": [1]}, tmp_path))
    with executor.session(name) as session, session.fork(name + "2") as fork:
        code = "print(rows, open('a').read()); open('a', 'w').close()"
        result = executor.execute(code, context=CodeExecutorContext(fork.session_id, {"rows": [1]}))
    assert (result["output"], (tmp_path / "a").read_text()) == ("[1, 2] mine\n", "mine")


@pytest.mark.parametrize("options", cases(snapshots={}, none={"undo_depth": 0}, stock={"kernel": "python3"}))
def test_with_room_for_one_kernel(tmp_path, options):
    with BuiltInCodeExecutor(max_sessions=1, state_dir=tmp_path, **options) as executor:
        session = executor.session("a")
        run_ok(session, "x = 1")
        fork = session.fork("b")
        assert [printed(fork, "x += 1; x"), printed(session, "x"), printed(fork.fork("c"), "x")] == ["2", "1", "2"]
    with BuiltInCodeExecutor(state_dir=tmp_path, **options) as executor:
        with pytest.raises(SessionExistsError):
            executor.session("a").fork("b")
        assert printed(executor.session("c"), "x") == "2"
