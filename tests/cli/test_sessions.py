"""`kernelexec sessions` and `kernelexec run --session`."""

import contextlib
import json
from pathlib import Path

import pytest

from kernelexec import BuiltInCodeExecutor
from kernelexec.cli import main
from kernelexec.state.store import Store


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("KERNELEXEC_STATE_DIR", str(tmp_path / "state"))
    return Store(tmp_path / "state")


@pytest.fixture
def command(capsys):
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.mark.slow
def test_continue_list_and_delete(command, tmp_path, monkeypatch):
    name = "a/b\x1b"
    assert command("run", "--session", name, "-c", "x = 41; 1 / 0")[0] == 1
    monkeypatch.chdir(tmp_path)
    assert command("run", "--session", name, "-c", "open('made', 'w').close(); x + 1") == (0, "42\n", "")
    code, _, err = command("run", "--session", name, "--working-directory", ".", "-c", "1")
    assert (code, "cannot move" in err) == (2, True)

    assert command("sessions")[1].splitlines()[1].split()[:3] == [repr(name), "saved", "2"]
    (row,) = json.loads(command("sessions", "list", "--json")[1])
    assert (row["session_id"], row["working_directory"]) == (name, str(tmp_path / "work"))

    code, _, err = command("sessions", "delete", "other", name)
    assert (code, "no session 'other'" in err) == (2, True)
    assert command("sessions", "--json") == (0, "[]\n", "")
    assert (tmp_path / "work/made").exists()


@pytest.mark.slow
@pytest.mark.parametrize("other_file", ["notes", ".env"])
def test_script_and_rerun(command, other_file):
    Path(other_file).touch()
    Path("n").write_text("1")
    Path("a.py").write_text("n = int(open('n').read())\n# %%\nunused = 0\n# %%\nopen('m', 'w').write('m' * n)")
    assert command("run", "--session", "s", "a.py")[0] == 0
    code, script, _ = command("script", "--session", "s", "--file", "m")
    assert (code, "open('n')" in script, "unused" in script) == (0, True, False)
    assert json.loads(command("script", "--session", "s", "--cell", "2", "--notebook")[1])["nbformat"] == 4

    Path("n").write_text("3")
    code, _, err = command("rerun", "--session", "s", "--edit", "1=k = 1")
    assert (code, "NameError" in err, Path("m").read_text()) == (1, True, "m")
    assert command("rerun", "--session", "s")[:2] == (0, "3\n") and Path("m").read_text() == "mmm"
    assert "up to date" in command("rerun", "--session", "s")[2]
    code, _, err = command("rerun", "--session", "other")
    assert (code, "no session 'other'" in err) == (2, True)


def test_a_session_from_the_library_keeps_its_workspace(command, store):
    with BuiltInCodeExecutor(state_dir=store.path) as executor:
        executor.session("s").write_file("a", "inside")
        assert "in use" in command("sessions", "delete", "s")[2]
    assert command("run", "--session", "s", "-c", "print(open('a').read())") == (0, "inside\n", "")


def test_a_damaged_session_is_listed_and_can_be_deleted(command, store):
    with contextlib.closing(store.claim("s")) as saved:
        (saved.folder / "session.json").write_text("{")
    _, out, err = command("sessions")
    name, status, *_ = out.splitlines()[1].split()
    assert (status, "cannot be read" in err) == ("damaged", True)
    code, _, err = command("run", "--session", "s", "-c", "1")
    assert (code, "damaged" in err) == (2, True)
    assert command("sessions", "delete", name) == (0, "", "")
    assert not saved.folder.exists()


def test_where_sessions_are_saved(command, tmp_path, monkeypatch):
    for arguments in (("--state-dir", "flag", "list"), ("list", "--state-dir", "flag")):
        assert str(tmp_path / "work/flag") in command("sessions", *arguments)[2]
    assert str(tmp_path / "state") in command("sessions")[2]
    monkeypatch.delenv("KERNELEXEC_STATE_DIR")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    assert str(tmp_path / "xdg/kernelexec") in command("sessions")[2]
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert str(tmp_path / ".local/state/kernelexec") in command("sessions")[2]


def test_bad_state_dirs(command):
    Path("file").touch()
    assert "not a directory" in command("sessions", "--state-dir", "file")[2]
    assert "needs --session" in command("run", "--state-dir", "x", "-c", "1")[2]
    code, _, err = command("run", "--session", "s", "--state-dir", "inside", "-c", "1")
    assert (code, "inside" in err) == (2, True)
