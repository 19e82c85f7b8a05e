"""A loss has to reach a result, whatever becomes of the session before its next cell."""

import asyncio
import shutil

import pytest

from kernelexec import BuiltInCodeExecutor
from kernelexec.errors import StateError
from kernelexec.session import saving
from kernelexec.state.store import Store
from support import printed, run_ok

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def executor(state):
    with BuiltInCodeExecutor(state_dir=state, undo_depth=0) as opened:
        yield opened


def as_a_killed_host_leaves_it(executor, state, session):
    """The session's folder as it is now, under another id."""
    store, name = Store(state), session.session_id + " again"
    while True:
        try:
            shutil.copytree(store.folder(session.session_id), store.folder(name))
        except shutil.Error:  # An autosave has just replaced a file.
            shutil.rmtree(store.folder(name))
        else:
            return executor.session(name)


def lose_python_without_a_result(session):
    run_ok(session, "x = 1")
    session._handle.submit(lambda core: core.runtime.lose_kernel("The kernel was killed.")).result()


@pytest.mark.parametrize("then", ["hibernate", "fork"])
def test_a_lost_kernel_is_still_reported_as_lost(session, then):
    lose_python_without_a_result(session)
    if then == "fork":
        session = session.fork(session.session_id + " forked")
    else:
        session.hibernate()
    result = run_ok(session, "1")
    assert result.state == "lost"
    assert "fresh python kernel" in " ".join(result.notices)


def test_a_loss_names_the_cell_of_an_autosave_that_was_being_written(session):
    run_ok(session, "x = 1")
    session.hibernate()
    run_ok(session, "x = 2")

    async def lose_while_saving(core):
        archive, add_part, losing = core.runtime.archive, core.runtime.archive.add_part, []

        async def add_after_the_loss(content, *details):
            content = list(content)
            losing.append(asyncio.create_task(core.runtime.lose_kernel("The kernel was killed.")))
            await asyncio.sleep(0)  # The loss goes as far as it can.
            await add_part(content, *details)

        archive.add_part = add_after_the_loss
        await core._saver.save({"python"})
        del archive.add_part
        await losing[0]

    session._handle.submit(lose_while_saving).result()
    result = run_ok(session, "x")
    assert result.output.strip() == "2"
    assert "saved after cell 2" in " ".join(result.notices)


def test_a_killed_host_names_the_languages_that_had_no_autosave(executor, state, session):
    run_ok(session, "x = 1")
    session.hibernate()
    run_ok(session, "y=2", language="bash")
    result = run_ok(as_a_killed_host_leaves_it(executor, state, session), "x")
    assert result.state == "lost"
    assert "python variables came back as they were after cell 1" in result.notices[0]
    assert "The state of bash is gone" in result.notices[1]


def test_waking_does_not_use_up_a_notice(executor, state, session, languages_here):
    if "ir" not in languages_here:
        pytest.skip("needs R's kernel, IRkernel")
    run_ok(session, "y <- 2", language="r")
    assert session.hibernate() == ["The state of ir cannot be saved."]
    session.list_files()
    notices = run_ok(as_a_killed_host_leaves_it(executor, state, session), "1").notices
    assert notices == ["The session was hibernated, which did not keep the state of ir."]


@pytest.mark.parametrize("language", ["python", "bash"])
def test_a_language_that_was_only_read_from_has_nothing_to_lose(session, language):
    assert session.get_variable("x", 0, language=language) == 0
    assert run_ok(session.fork(session.session_id + " forked"), "1").notices == []
    session.hibernate()
    assert run_ok(session, "1").notices == []


def test_sql_forgets_the_frames_of_a_lost_kernel():
    with BuiltInCodeExecutor(undo_depth=0) as executor:
        session = executor.session("s")
        run_ok(session, "import pandas as pd; frame = pd.DataFrame({'n': [41]})")
        assert "41" in printed(session, "FROM frame", language="sql")
        session._handle.submit(lambda core: core.runtime.worker("python").replace(None)).result()
        session._handle.submit(lambda core: core.runtime.lose("python", "It died.")).result()
        assert session.variables() == []
        assert session.run("FROM frame", "sql").status == "error"


def test_a_variable_that_crashes_as_it_loads_costs_only_itself(session):
    crasher = "import os\nclass Bad:\n    def __reduce__(self): return os.abort, ()\n"
    run_ok(session, f"{crasher}shared = [1]; bad = Bad(); holder = [shared, bad]; after = (shared, Bad)")
    session.hibernate()
    result = run_ok(session, "print(after[0] is shared, after[1] is Bad)")
    assert result.output == "True True\n"
    assert all(f"`{name}` (it failed to load: it crashed" in result.notices[0] for name in ("bad", "holder"))


def test_the_rollback_of_a_cancelled_cell_is_not_blamed_on_the_next():
    async def cancel(session):
        begun = asyncio.Event()
        code = "import time; print('begun'); time.sleep(600)"
        call = asyncio.create_task(session.run(code, atomic=True, on_stdout=lambda _: begun.set()))
        await begun.wait()
        call.cancel()
        await asyncio.wait([call])
        return await session.run("1")

    with BuiltInCodeExecutor() as executor:
        result = asyncio.run(cancel(executor.async_session("s")))
    assert result.state == "kept"
    assert result.notices[-1].endswith("rolled back to before cell 1.")


@pytest.mark.parametrize("woken", [True, False])
def test_a_restart_outlasts_a_killed_host(executor, state, session, woken):
    run_ok(session, "x = 1")
    session.hibernate()
    if woken:
        run_ok(session, "x = 2")
    session.restart()
    result = run_ok(as_a_killed_host_leaves_it(executor, state, session), "'x' in dir()")
    assert (result.output.strip(), result.execution_count, result.state) == ("False", 2 + woken, "kept")
    assert [notice.partition(".")[0] for notice in result.notices] == ["The session was restarted"]


def restart_on_a_full_disk(session, folder):
    (folder / "session.draft").symlink_to("/dev/full")
    with pytest.raises(StateError, match="No space left"):
        session.restart()


@pytest.mark.parametrize("has_unloaded_state", [True, False])
def test_a_restart_that_cannot_be_saved_says_what_is_left(state, session, has_unloaded_state, monkeypatch):
    monkeypatch.setattr(saving, "AUTOSAVE_SECONDS", 600)
    run_ok(session, "x = 1")
    if has_unloaded_state:
        run_ok(session, "y=5", language="bash")
    session.hibernate()
    run_ok(session, "x = 2")
    restart_on_a_full_disk(session, Store(state).folder(session.session_id))
    result = run_ok(session, "x")
    assert (result.output.strip(), result.state) == ("1", "lost")
    assert "as they were saved after cell" in result.notices[0]
    session.hibernate()
    assert printed(session, "echo $y", language="bash") == "5" * has_unloaded_state


def test_a_restart_that_cannot_be_saved_leaves_damaged_state_in_place(state, session):
    run_ok(session, "x = 1")
    session.hibernate()
    folder = Store(state).folder(session.session_id)
    manifest = (folder / "session.json").read_text()
    (folder / "session.json").write_text("")
    restart_on_a_full_disk(session, folder)
    session.hibernate()
    (folder / "session.json").write_text(manifest)
    assert printed(session, "x") == "1"
