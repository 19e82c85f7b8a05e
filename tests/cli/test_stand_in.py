"""A folder that nobody named keeps its hidden files and keys from the code."""

import errno
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from kernelexec import WorkspaceError
from kernelexec.cli import main, stand_in
from kernelexec.cli.stand_in import StandIn

PRIVATE = [".env", ".git/config", "data/deep/.env.local", "data/.ssh/id", "data/id_rsa", "prod.env", "dotfiles/netrc"]
ISOLATIONS = pytest.mark.parametrize("isolation", ["namespaces", "landlock"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    for name, text in (dict.fromkeys(PRIVATE, "private") | {"a.csv": "a", "data/deep/b.csv": "b"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / ".netrc").symlink_to("dotfiles/netrc")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("KERNELEXEC_STATE_DIR", str(tmp_path / "state"))
    return folder


@pytest.fixture
def run(capsys):
    return lambda code, *flags: (main(["run", "-c", code, *flags]), *capsys.readouterr())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@ISOLATIONS
def test_the_code_has_the_data_and_nothing_private(run, folder, isolation):
    Path("alias").symlink_to(folder / ".env")
    before = contents(folder)
    code = f"""
import contextlib, os, pathlib
for root in ('.', '..', {str(folder)!r}):
    for name in {[*PRIVATE, "alias"]}:
        with contextlib.suppress(OSError): print(open(f'{{root}}/{{name}}').read())
with contextlib.suppress(OSError): open({str(folder / ".git/config")!r}, 'w').close()
print(sorted(map(str, pathlib.Path().rglob('*.csv'))))
open('data/out.txt', 'w').write(open('data/deep/b.csv').read())
os.remove('a.csv')
"""
    assert run(code, "--isolation", isolation)[:2] == (0, "['a.csv', 'data/deep/b.csv']\n")
    del before["a.csv"]
    assert contents(folder) == before | {"data/out.txt": "b"} and not list(folder.glob(".kernelexec*"))


@pytest.mark.slow
@ISOLATIONS
def test_what_is_named_is_handed_over(run, isolation):
    code, flags = "print(open('.env').read())", ("--isolation", isolation)
    assert "--working-directory ." in run(code, *flags)[2]
    assert run(code, "--working-directory", ".", *flags) == (0, "private\n", "")
    mounted = run(f"{code}; open('a.csv', 'w')", "--mount", ".env", "--mount", "a.csv", *flags)
    assert mounted[:2] == (1, "private\n") and Path("a.csv").read_text() == "a"


@pytest.mark.slow
@ISOLATIONS
def test_a_session_follows_each_runs_flags(run, folder, isolation, monkeypatch, capsys):
    flags, look = ("--session", "s", "--isolation", isolation), "print(x, os.path.exists('.env'), open('a.csv').read())"
    assert run("import os; x = 1", *flags)[0] == 0
    assert run(look, *flags, "--working-directory", ".")[:2] == (0, "1 True a\n")
    monkeypatch.chdir(folder.parent)
    assert run(look, *flags)[:2] == (0, "1 False a\n")
    main(["sessions", "--json"])
    assert json.loads(capsys.readouterr().out)[0]["working_directory"] == str(folder)


@pytest.mark.slow
def test_under_namespaces_paths_are_the_real_ones(folder):
    (folder.parent / "beside.csv").write_text("c")
    venv.create(".venv", symlinks=True)
    (packages,) = folder.glob(".venv/lib/*/site-packages")
    (packages / "host.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    code = f"open({str(folder / 'out')!r}, 'w')"
    code += f".write(open({str(folder / 'a.csv')!r}).read() + open('../beside.csv').read())"
    flags = ["--isolation", "namespaces", "--mount", "../beside.csv", "--python", ".venv/bin/python"]
    flags += ["--mount", sysconfig.get_path("purelib")]
    assert main(["run", "-c", code, *flags]) == 0
    assert Path("out").read_text() == "ac" and not list(folder.glob(".kernelexec*"))


@pytest.mark.slow
def test_charts_are_seen_by_later_cells_and_checks_hold_for_the_real_folder(run, folder):
    code = "display({'image/svg+xml': '<svg/>'}, raw=True)\n# %%\nimport os; print(*os.listdir('charts'))"
    assert run(code)[:2] == (0, f"{os.listdir('charts')[0]}\n")
    assert "PYTHONPATH is inside" in run("1", "--env", f"PYTHONPATH={folder}/data")[2]


@pytest.mark.slow
def test_a_run_that_is_told_to_end_hands_its_files_back(folder):
    code = "import time; open('out', 'w').close(); print('ready'); time.sleep(50)"
    with subprocess.Popen([sys.executable, "-m", "kernelexec", "run", "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 143 and Path("out").exists() and not list(folder.glob(".kernelexec*"))


@pytest.fixture(params=["links", "copies"])
def either_way(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "no links here")

    if request.param == "copies":
        monkeypatch.setattr(os, "link", refuse)


def save_anew(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").rename(path)


def set_aside(capsys):
    return contents(Path(capsys.readouterr().err.split()[-1]))


def test_changes_are_handed_back(folder, either_way):
    for name in ("mine", "becomes a folder"):
        Path(name).write_text("old")
    before = contents(folder)
    with StandIn(folder, "a", [], []) as place:
        (place.path / "a.csv").write_text("edited")
        (place.path / "data").rename(place.path / "moved")
        (place.path / "becomes a folder").unlink()
        (place.path / "becomes a folder").mkdir()
        (place.path / "mine").unlink()
        save_anew(folder / "mine", "saved meanwhile")
    del before["data/deep/b.csv"], before["becomes a folder"]
    assert contents(folder) == before | {"a.csv": "edited", "moved/deep/b.csv": "b", "mine": "saved meanwhile"}
    assert Path("becomes a folder").is_dir()


@pytest.mark.parametrize("name", ["a.csv", "new.csv"])
@pytest.mark.parametrize("write", [Path.write_text, save_anew])
def test_a_file_that_both_have_written_is_kept_twice(folder, either_way, capsys, name, write):
    with StandIn(folder, "a", [], []) as place:
        write(place.path / name, "the code's")
        save_anew(folder / name, "the user's")
        place.hand_back()
    assert Path(name).read_text() == "the user's" and set_aside(capsys) == {name: "the code's"}


def test_an_edit_of_a_file_that_the_code_has_replaced_is_kept(folder, either_way, capsys):
    with StandIn(folder, "a", [], []) as place:
        save_anew(place.path / "a.csv", "the code's")
        os.utime(place.path / "a.csv", (1, 1))
        Path("a.csv").write_text("the user's")
    assert Path("a.csv").read_text() == "the user's" and set_aside(capsys) == {"a.csv": "the code's"}


def test_the_code_can_write_a_file_again_and_again(folder, either_way, capsys):
    with StandIn(folder, "a", [], []) as place:
        for turn in range(3):
            (place.path / "a.csv").write_text("half")
            save_anew(place.path / "a.csv", "whole")
            place.hand_back()
            (place.path / "a.csv").write_text(str(turn))
            place.hand_back()
    assert (Path("a.csv").read_text(), capsys.readouterr().err) == ("2", "")


def test_a_folder_that_was_removed_meanwhile_is_made_again(folder):
    with StandIn(folder, "a", [], []) as place:
        (place.path / "data/deep/out").write_text("new")
        shutil.rmtree("data")
    assert contents(folder / "data") == {"deep/out": "new"}


def test_one_file_that_cannot_be_handed_back_does_not_hold_up_the_rest(folder, capsys):
    with pytest.raises(WorkspaceError), StandIn(folder, "a", [], []) as place:
        for name in ("data/deep/out", "last"):
            (place.path / name).write_text("new")
        shutil.rmtree("data/deep")
        Path("data/deep").touch()
    assert Path("last").exists() and set_aside(capsys) == {"data/deep/out": "new"}


def test_nothing_is_deleted_because_the_stand_in_was(folder):
    before = contents(folder)
    with pytest.raises(WorkspaceError), StandIn(folder, "a", [], []) as place:
        shutil.rmtree(place.path)
    assert contents(folder) == before


def test_the_next_run_tells_what_a_killed_one_left_and_spares_a_live_one(folder, capsys):
    with StandIn(folder, "live", [], []) as live:
        killed = shutil.copytree(live.path, folder / ".kernelexec-run-killed", copy_function=os.link)
        (killed / "out").write_text("result")
        with StandIn(folder, "next", [], []):
            assert set_aside(capsys) == {"out": "result"} and not killed.exists()
        with pytest.raises(WorkspaceError):
            StandIn(folder, "live", [], []).__enter__()
        assert (live.path / "a.csv").exists()


def test_git_does_not_pick_up_the_stand_in(folder):
    def added():
        subprocess.run(["git", "add", "-A"], check=True)
        return subprocess.check_output(["git", "ls-files"])

    shutil.rmtree(".git")
    subprocess.run(["git", "init", "-q"], check=True)
    before = added()
    with StandIn(folder, "a", [], []):
        assert b"a.csv" in before and added() == before
    assert added() == before


def test_private_names_and_the_hosts_code_are_never_written(folder, capsys):
    before, planted = contents(folder), [".env", ".git/hooks/pre-commit", "data/deep/b.csv", "dotfiles/netrc"]
    with StandIn(folder, "a", [folder / "data/deep"], []) as place:
        for name in planted:
            (place.path / name).parent.mkdir(parents=True, exist_ok=True)
            (place.path / name).write_text("planted")
    kept = Path(capsys.readouterr().err.split()[-1])
    assert contents(kept) == dict.fromkeys(planted, "planted")
    assert {name: text for name, text in contents(folder).items() if not name.startswith(kept.name)} == before


def test_a_folder_that_is_too_large_is_refused(folder, monkeypatch):
    monkeypatch.setattr(stand_in, "MAX_ENTRIES", 2)
    with pytest.raises(WorkspaceError, match=r"more than 2 other files.*--working-directory"):
        StandIn(folder, "a", [], []).__enter__()
