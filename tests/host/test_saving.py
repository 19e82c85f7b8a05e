"""What is saved and when. A loss has to reach a result, whatever becomes of the session before its next cell."""

import asyncio
import functools
import shutil
import time

import pytest

from kernelexec.errors import StateError, VariableError
from kernelexec.kernel.connection import Kernel
from kernelexec.session import saving
from kernelexec.state.manifest import Manifest
from kernelexec.state.store import Store
from scripted import CRASH
from support import kinds, numbers, printed, run_ok, told, wait_until


@pytest.fixture
def after_a_kill(manager, state):
    """Returns the session as a killed host would leave it now, under another id."""

    def copy():
        shutil.copytree(Store(state).folder("s"), Store(state).folder("again"))
        return manager.session("again")

    return copy


def lose_the_kernel(session):
    return session._handle.submit(lambda core: core.runtime.lose_kernel("The kernel was killed.")).result()


@pytest.mark.parametrize("then", ["hibernate", "fork"])
def test_a_lost_kernel_is_still_reported_as_lost(session, then):
    run_ok(session, "x = 1")
    lose_the_kernel(session)
    if then == "fork":
        session = session.fork("forked")
    else:
        session.hibernate()
    result = run_ok(session, "pass")
    assert (result.state, kinds(result)) == ("lost", ["lost"])


def test_a_notice_keeps_its_kind_on_the_disk(session):
    session.write_file("given", "a")
    session.hibernate()
    assert kinds(run_ok(session, "pass")) == ["added_files"]


@pytest.mark.parametrize("source", ["snapshot", "worker", "worker after the snapshot failed"])
def test_a_lost_kernel_comes_back_from_its_autosave(launcher, make_manager, state, monkeypatch, source):
    monkeypatch.setattr(saving, "AUTOSAVE_SECONDS", 0.01)
    launcher.faults["save_snapshot"].extend([CRASH] if "failed" in source else [])
    session = make_manager(undo_depth=int(source != "worker")).session("s")
    run_ok(session, "x = 1")
    wait_until(lambda: Manifest.read(Store(state).folder("s")).parts)
    result = session.run("x = 2; kill_kernel()")
    assert (result.state, numbers(told(result, "lost"))) == ("lost", [1])
    assert printed(session, "print(x)") == "1"


def test_the_rest_after_a_slow_autosave_counts_from_that_save(session):
    async def pause_after(core, seconds_ago):
        core.saver._timer.cancel()
        core.saver._timer, core.saver._rested_at = None, time.monotonic() + 4000 - seconds_ago
        core.saver._schedule()
        return core.saver._timer.when() - asyncio.get_running_loop().time()

    run_ok(session, "x = 1")
    for seconds_ago, pause in ((1000, 3000), (5000, saving.AUTOSAVE_SECONDS)):
        found = session._handle.submit(functools.partial(pause_after, seconds_ago=seconds_ago)).result()
        assert found == pytest.approx(pause, abs=60)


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
        await core.saver.save({"python"})
        await losing[0]

    session._handle.submit(lose_while_saving).result()
    result = run_ok(session, "print(x)")
    assert (result.output, numbers(told(result, "lost"))) == ("2\n", [2])


def test_with_no_autosave_an_older_value_is_not_read_before_the_loss_is_told(make_manager):
    session = make_manager(state_dir=None).session("s")
    run_ok(session, "x = 1")
    session.checkpoint("first")
    run_ok(session, "x = 2")
    lose_the_kernel(session)
    with pytest.raises(VariableError, match="Only an earlier value"):
        session.get_variable("x")
    assert run_ok(session, "pass").state == "lost"
    assert session.get_variable("x") == 1


def test_a_variable_that_cannot_be_saved_is_named_at_both_ends(session):
    run_ok(session, "good, bad = 1, {1}")
    assert "`bad`" in " ".join(session.hibernate())
    result = run_ok(session, "print(good)")
    assert (result.output, result.state) == ("1\n", "kept") and "`bad`" in told(result, "left_out")


def test_a_failed_save_leaves_the_session_live(launcher, session):
    run_ok(session, "x = 1")
    launcher.faults["save"].append({"refusal": "the disk is full"})
    with pytest.raises(StateError, match="the disk is full"):
        session.hibernate()
    assert printed(session, "print(x)") == "1"


def test_a_checkpoint_that_does_not_load_leaves_the_session_as_it_was(launcher, session):
    run_ok(session, "x = 1; write('old')")
    session.checkpoint("first")
    session.hibernate()
    run_ok(session, "x = 2; remove('old')")
    launcher.faults["load"].append({"refusal": "it is damaged"})
    with pytest.raises(StateError, match="it is damaged"):
        session.restore("first")
    result = run_ok(session, "print(x)")
    assert (result.output, result.notices, session.list_files()) == ("2\n", [], [])


def test_a_worker_that_failed_to_load_is_gone_before_its_memory_counts(launcher, session, monkeypatch):
    run_ok(session, "x = 1")
    session.hibernate()
    replace, was_copying = Kernel.replace_worker, []

    def note_and_replace(kernel, *arguments):
        was_copying.append(kernel.activity.is_copying)
        return replace(kernel, *arguments)

    monkeypatch.setattr(Kernel, "replace_worker", note_and_replace)
    launcher.faults["load"].append({"refusal": "it is too large"})
    with pytest.raises(StateError, match="it is too large"):
        session.run("pass")
    assert was_copying == [True]


def test_a_killed_host_names_the_languages_that_had_no_autosave(session, after_a_kill):
    run_ok(session, "x = 1")
    session.hibernate()
    run_ok(session, "y = 2", language="bash")
    result = run_ok(after_a_kill(), "print(x)")
    assert (result.output, result.state, result.execution_count) == ("1\n", "lost", 3)
    assert "python" in told(result, "not_saved") and numbers(told(result, "not_saved")) == [1, 2]
    assert "bash" in told(result, "lost")


def test_an_undo_is_a_change_that_a_killed_host_loses(session, after_a_kill):
    run_ok(session, "x = 1")
    run_ok(session, "x = 2")
    session.checkpoint("saved")
    session.undo()
    assert run_ok(after_a_kill(), "pass").state == "lost"


def test_waking_does_not_use_up_a_notice(session, after_a_kill):
    run_ok(session, "y = 2", language="unsavable")
    assert "unsavable" in " ".join(session.hibernate())
    session.list_files()
    result = run_ok(after_a_kill(), "pass")
    assert kinds(result) == ["lost"] and "unsavable" in result.notices[0]


@pytest.mark.parametrize("language", ["python", "bash"])
def test_a_language_that_was_only_read_from_has_nothing_to_lose(session, language):
    assert session.get_variable("x", 0, language=language) == 0
    assert run_ok(session.fork("forked"), "pass").notices == []
    session.hibernate()
    assert run_ok(session, "pass").notices == []


@pytest.mark.parametrize("woken", [True, False])
def test_a_restart_outlasts_a_killed_host(session, after_a_kill, woken):
    run_ok(session, "x = 1")
    session.hibernate()
    if woken:
        run_ok(session, "x = 2")
    session.restart()
    result = run_ok(after_a_kill(), "print('x' in dir())")
    assert (result.output, result.execution_count, result.state) == ("False\n", 2 + woken, "kept")
    assert kinds(result) == ["restarted"]


def restart_on_a_full_disk(session, folder):
    (folder / "session.draft").symlink_to("/dev/full")
    with pytest.raises(StateError, match="No space left"):
        session.restart()


@pytest.mark.parametrize("has_unloaded_state", [True, False])
def test_a_restart_that_cannot_be_saved_says_what_is_left(state, session, has_unloaded_state):
    run_ok(session, "x = 1")
    if has_unloaded_state:
        run_ok(session, "y = 5", language="bash")
    session.hibernate()
    run_ok(session, "x = 2")
    restart_on_a_full_disk(session, Store(state).folder("s"))
    result = run_ok(session, "print(x)")
    assert (result.output, result.state, numbers(told(result, "lost"))) == ("1\n", "lost", [1 + has_unloaded_state])
    session.hibernate()
    assert session.get_variable("y", None, language="bash") == (5 if has_unloaded_state else None)


def test_a_restart_that_cannot_be_saved_leaves_damaged_state_in_place(state, session):
    run_ok(session, "x = 1")
    session.hibernate()
    folder = Store(state).folder("s")
    manifest = (folder / "session.json").read_text()
    (folder / "session.json").write_text("")
    restart_on_a_full_disk(session, folder)
    session.hibernate()
    (folder / "session.json").write_text(manifest)
    assert printed(session, "print(x)") == "1"


def test_a_kernel_that_is_lost_just_after_a_variable_was_set_is_reported(session, monkeypatch):
    async def lose(lender, language, name):
        await lender._runtime.lose_kernel("The kernel was killed.")

    with monkeypatch.context() as patch:
        patch.setattr("kernelexec.session.frames.FrameLender.lend_for_table", lose)
        session.set_variable("x", 1)
    assert run_ok(session, "pass").state == "lost"
