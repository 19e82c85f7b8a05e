"""What fits while it is live survives every way of carrying it. The engine's copies count against no limit."""

import pytest

from kernelexec import BuiltInCodeExecutor, CodeExecutorContext
from kernelexec.errors import LimitError, StateError, VariableError
from kernelexec.state.manifest import Manifest
from kernelexec.state.store import Store
from support import cases, printed, run_ok, told, wait_until

pytestmark = pytest.mark.slow

LIMITS = {"max_memory": 128, "max_disk": 20, "max_file_size": 40, "timeout": 120}
BUFFER = "import io; big = io.BytesIO()\nfor _ in range(90): big.write(b'x' * 10**6)"
COPIER = "class Copier:\n    def __getstate__(self): return bytes(self.data)\n"
COPIER += "    def __setstate__(self, state): self.data = bytearray(state)\n"


@pytest.fixture(scope="module")
def durable(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    with BuiltInCodeExecutor(state_dir=state, **LIMITS) as executor:
        executor.manager.warm_up()
        yield executor, Store(state)


@pytest.fixture
def session(durable, request):
    yield durable[0].session(request.node.name)
    durable[0].manager.delete(request.node.name)


@pytest.mark.parametrize(
    ("setup", "question"),
    cases(
        buffer=(BUFFER, "big.tell(), big.getbuffer()[-1]"),
        slice=("import numpy as np; big = np.ones((120_000, 100))[:, 1:]", "big.shape, big.sum()"),
        untouched_zeros=("import numpy as np; big = np.zeros((10_000, 10_000)); big[7, 7] = 1", "big[7].sum()"),
        shared_columns=(
            "import numpy as np, pandas as pd\nbig = pd.DataFrame(np.ones((10**6, 11)), copy=False)\n"
            "renamed = [big.add_prefix(str(n)) for n in range(9)]",
            "renamed[8].iloc[-1, -1]",
        ),
        copied_state=(f"{COPIER}big = Copier(); big.data = bytearray(b'x') * 10**8", "len(big.data)"),
        larger_once_loaded=("big = [[0.5] * 2500 for _ in range(2500)]", "big[-1][-1]"),
    ),
)
def test_what_fits_while_live_wakes_and_forks(durable, session, setup, question):
    run_ok(session, setup)
    expected = printed(session, question)
    assert session.hibernate() == []
    fork = session.fork("copy")
    for each in (session, fork):
        result = run_ok(each, question)
        assert (result.output.strip(), result.notices) == (expected, [])
    durable[0].manager.delete("copy")


def test_a_large_session_moves_to_a_fresh_worker(session):
    run_ok(session, f"import polars\n{BUFFER}")
    assert session.run("import os; os._exit(1)").state == "rolled_back"
    run_ok(session, "big = None")
    session.undo()
    assert printed(session, "big.tell()") == "90000000"


def test_the_limit_holds_again_after_waking(session):
    run_ok(session, BUFFER)
    session.hibernate()
    assert session.run("more = b'x' * 60_000_000").status == "out_of_memory"


def test_a_session_that_needs_a_higher_limit_is_refused_and_kept(tmp_path):
    with BuiltInCodeExecutor(state_dir=tmp_path) as executor:
        run_ok(executor.session("s"), BUFFER)
    with BuiltInCodeExecutor(state_dir=tmp_path, max_memory=64) as executor:
        with pytest.raises(StateError, match=r"memory limit of 64 MB.*has been kept"):
            executor.session("s").run("1")
        assert Manifest.read(Store(tmp_path).folder("s")).parts


@pytest.mark.parametrize(
    ("failure", "message"),
    cases(
        no_memory=("raise MemoryError", "not enough memory for `fragile`"),
        past_the_limit=("return list, ([b'x' * 2**20 + bytes(1) for _ in range(900)], time.sleep(9))", "memory limit"),
        crash=("os.abort()", "`fragile` was saved before"),
    ),
)
def test_a_failed_save_is_an_error_and_replaces_nothing(durable, session, failure, message):
    fragile = f"class Fragile:\n    def __reduce__(self):\n        if os.path.exists('fail'): {failure}\n"
    run_ok(
        session, f"import os, time\n{fragile}        return Fragile, ()\nfragile = Fragile(); lazy = (n for n in [1])"
    )
    folder = durable[1].folder(session.session_id)
    wait_until(lambda: Manifest.read(folder).parts)
    saved = Manifest.read(folder).parts
    session.write_file("fail", "")
    with pytest.raises(StateError, match=message):
        session.hibernate()
    assert Manifest.read(folder).parts == saved
    assert printed(session, "os.remove('fail'); next(lazy)") == "1"
    assert session.hibernate() == ["These variables could not be saved: `lazy` (cannot pickle 'generator' object)."]


def test_an_idle_session_that_cannot_be_saved_stays_live(tmp_path, caplog):
    with BuiltInCodeExecutor(state_dir=tmp_path, idle_timeout=0.2, max_sessions=2) as executor:
        session = executor.session("s")
        run_ok(session, "class Huge:\n    def __reduce__(self): raise MemoryError\nhuge = Huge()")
        wait_until(lambda: "Only the last save" in caplog.text)
        for name in "ab":  # The second needs room, which the first can give.
            run_ok(executor.session(name), "1")
        assert printed(session, "type(huge).__name__") == "'Huge'"


def test_what_failed_to_load_is_kept_on_disk(durable, session):
    run_ok(session, "open('mine.py', 'w').write('class Thing: pass'); import mine, os; it = mine.Thing()")
    run_ok(session, "os.remove('mine.py')")
    session.hibernate()
    folder = durable[1].folder(session.session_id)
    before = Manifest.read(folder).parts
    assert "`it`" in told(run_ok(session, "1"), "left_out")
    session.hibernate()
    assert Manifest.read(folder / "before-incomplete-load").parts == before != Manifest.read(folder).parts


@pytest.mark.parametrize("undo_depth", [0, 1])
def test_an_oversize_value_is_refused_and_costs_nothing(undo_depth):
    with BuiltInCodeExecutor(max_memory=128, undo_depth=undo_depth) as executor:
        session = executor.session("s")
        run_ok(session, f"{BUFFER}\nlazy = (n for n in [1])")
        for name, size in [("new", 200), ("new", 60), *[("lazy", 60)] * undo_depth]:
            with pytest.raises(VariableError, match="does not fit the session's memory limit of 128 MB"):
                session.set_variable(name, b"x" * size * 10**6)
        result = run_ok(session, "print(next(lazy), 'new' in dir())")
        assert (result.output, result.notices) == ("1 False\n", [])


def test_files_from_the_host_obey_the_disk_limit(durable, session):
    session.write_file("a", b"x" * 15 * 2**20)
    for _ in range(2):  # First with no kernel, then with one.
        session.write_file("a", b"y" * 15 * 2**20)
        with pytest.raises(LimitError, match="disk limit of 20 MB"):
            session.write_file("b", b"x" * 6 * 2**20)
        with pytest.raises(LimitError, match="Nothing was written"):
            files = {"small": b"", "b": b"x" * 6 * 2**20}
            durable[0].execute("1", context=CodeExecutorContext(session.session_id), input_files=files)
    assert [file.path for file in session.list_files()] == ["a"]
