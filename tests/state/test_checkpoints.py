"""What a checkpoint outlasts, and what it costs."""

import pytest

from kernelexec import BuiltInCodeExecutor, LimitError, StateError
from kernelexec.session import checkpoints, history
from support import kinds, printed, run_ok, told

pytestmark = [pytest.mark.slow, pytest.mark.executors("namespaces")]

LAZY = "lazy = (n for n in range(9)); next(lazy); x = 1"


@pytest.fixture(scope="module")
def durable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    with BuiltInCodeExecutor(state_dir=folder) as executor:
        yield executor, folder


@pytest.mark.parametrize("loss", ["restart", "kill", "too_many"])
def test_one_that_has_left_memory_comes_from_disk_and_says_what_it_lacks(session, loss, monkeypatch):
    monkeypatch.setattr(history, "MOST_PINNED", 2)
    run_ok(session, LAZY)
    assert "`lazy`" in " ".join(session.checkpoint("a").notices)
    for _ in range(2):
        session.restore("a")
        assert printed(session, "x += 1; next(lazy)") == "1"
    if loss == "restart":
        session.restart()
    elif loss == "kill":
        run_ok(session, "import os; os.kill(-1, 9)")
    else:
        session.checkpoint("b"), session.checkpoint("c")
    session.restore("a")
    result = run_ok(session, "x")
    assert (result.output, "`lazy`" in told(result, "left_out")) == ("1\n", True)


def test_memory_pressure_costs_no_checkpoint():
    with BuiltInCodeExecutor(max_snapshot_memory=100) as executor:
        session = executor.session("a")
        for number in range(1, 5):
            run_ok(session, f"data = bytes([{number}]) * 60 * 2**20")
            session.checkpoint(str(number))
        for number in (1, 4, 2, 3):
            session.restore(str(number))
            assert printed(session, "data[-1]") == str(number)


def test_it_outlasts_hibernation_and_a_restore_is_saved(durable):
    executor, _ = durable
    session = executor.session("wakes")
    for value in (1, 2):
        run_ok(session, f"x = {value}; open('/tmp/x', 'w').write(str(x))")
        session.checkpoint(str(value))
    session.restore("1")
    session.hibernate()
    assert session.checkpoint("3").parent == "1"
    assert printed(session, "print(x, open('/tmp/x').read())") == "1 1"
    session.hibernate()
    assert printed(session.fork("from 2", at="2"), "print(x, open('/tmp/x').read())") == "2 2"
    session.restore("2")
    assert printed(session, "print(x, open('/tmp/x').read())") == "2 2"


def test_a_damaged_one_costs_the_session_nothing(durable):
    executor, folder = durable
    session = executor.session("damaged")
    run_ok(session, "x = 'to be damaged'")
    session.checkpoint("a")
    run_ok(session, "x = 2")
    session.hibernate()
    (state,) = [each for each in folder.glob("*/*/chunks/*") if b"\x8c\rto be damaged" in each.read_bytes()]
    state.write_bytes(state.read_bytes().replace(b"to be damaged", b"it is damaged"))
    with pytest.raises(StateError, match="damaged"):
        session.restore("a")
    assert printed(session, "x") == "2"


def test_every_kind_of_change_to_files_is_taken_back(session):
    look = """
import os
for root, folders, files in sorted(os.walk('.')):
    for path in sorted(os.path.join(root, name) for name in folders + files):
        print(path, os.lstat(path).st_mode, os.readlink(path) if os.path.islink(path) else os.path.isfile(path) and hash(open(path, 'rb').read()))
"""  # noqa: E501
    run_ok(session, "mkdir -p d/e empty; echo 1 > a; echo 2 > b; echo 3 > d/e/c; ln -s a link; : > 0", language="bash")
    run_ok(session, "import numpy as np; mapped = np.memmap('map', mode='w+', shape=2**21); mapped[0] = 1")
    before = printed(session, look)
    session.checkpoint("a")
    for change in ("rm -r d; echo > d; rm link; mkdir link; chmod 700 empty", "ln -f a b; mv 0 9; ln -sf /tmp d/e/c"):
        run_ok(session, change, language="bash")
        run_ok(session, "mapped[0] = 2")
        session.restore("a")
        assert (printed(session, look), printed(session, "int(mapped[0])")) == (before, "1")


def test_a_callers_directory_is_left_alone(tmp_path):
    with BuiltInCodeExecutor(working_directory=tmp_path) as executor:
        session = executor.session("a")
        run_ok(session, "x = 1")
        session.checkpoint("a")
        run_ok(session, "x = 2; open('new', 'w').close()")
        session.restore("a")
        for each in (session, session.fork("b", at="a")):
            result = run_ok(each, "import os; x, os.listdir()")
            assert (result.output, "files" in kinds(result)) == ("(1, ['new'])\n", True)


@pytest.mark.parametrize(("limit", "value"), [("MAX_CHECKPOINTS", 1), ("MAX_BYTES", 1000)])
def test_the_limits_refuse_a_further_one(session, monkeypatch, limit, value):
    monkeypatch.setattr(checkpoints, limit, value)
    run_ok(session, "x = 'x' * 1000")
    session.checkpoint("a")
    with pytest.raises(LimitError, match="Drop some"):
        session.checkpoint("b")
    session.drop_checkpoint("a")
    assert session.checkpoint("b").parent is None
