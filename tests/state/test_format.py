"""What is on disk: a sample of each format, which every release has to open, and files that cannot be opened."""

import json
import shutil
from pathlib import Path

import pytest

from kernelexec import BuiltInCodeExecutor
from kernelexec.errors import StateError
from kernelexec.state.chunks import Chunks
from kernelexec.state.manifest import Manifest
from kernelexec.state.store import Store
from soak import leftovers
from support import cases, printed, run_ok


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_of_each_format_opens(tmp_path, version):
    # The sandboxed executor saved them on Python 3.11. Never make one again: add a sample for each new format.
    shutil.copytree(Path(__file__).with_name(f"sample-v{version}"), tmp_path / "state")
    with BuiltInCodeExecutor(state_dir=tmp_path / "state") as executor:
        session = executor.session("sample")
        assert session.read_file("notes.txt") == b"kept\n"
        assert "- rows (list)" in (described := session.describe()) and "made in" not in described
        result = run_ok(
            session, "rate = 3; print(scale(2), type(point) is Point, point.norm(), pair[0] is pair[1] is rows)"
        )
        assert (result.output, result.notices, result.execution_count) == ("6 True 5.0 True\n", [], 2)
        assert printed(session, "print(grid.tolist(), np.__name__)") == "[[0, 1, 2], [3, 4, 5]] numpy"
        assert "class Point" in printed(session, "%history 1")
        if version >= 2:
            run_ok(session, "view[0] = -1; log.write('two'); wide = np.get_printoptions()['linewidth']")
            assert printed(session, "print(*long[9:12], open('log').read(), wide)") == "9 -1 11 onetwo 200"


@pytest.mark.parametrize("version", [2, 3])
def test_a_script_has_the_whole_history_from_before_lineage(tmp_path, version):
    shutil.copytree(Path(__file__).with_name(f"sample-v{version}-checkpoints"), tmp_path, dirs_exist_ok=True)
    with BuiltInCodeExecutor(state_dir=tmp_path, isolation="namespaces") as executor:
        session = executor.session("sample")
        last = run_ok(session, "loud = shout()").execution_count
        assert session.script(variable="loud").cells == list(range(1, last + 1))
        assert session.verify(variable="loud").matches


@pytest.mark.parametrize("version", [2, 3])
def test_the_checkpoints_of_each_format_open(tmp_path, version):
    shutil.copytree(Path(__file__).with_name(f"sample-v{version}-checkpoints"), tmp_path, dirs_exist_ok=True)
    look = "print(shout(), open('d/stage').read(), open('/tmp/stage').read())"
    with BuiltInCodeExecutor(state_dir=tmp_path, isolation="namespaces") as executor:
        session = executor.session("sample")
        assert printed(session, look) == "NOW now late"
        assert [(each.name, each.parent) for each in session.checkpoints()] == [("early", None), ("late", "early")]
        assert session.checkpoint("now").parent == "late"
        for name, cells in (("early", 2), ("late", 4)):
            session.restore(name)
            assert sum(bool(cell.execution_count) for cell in session.to_notebook().cells) == cells
            assert printed(session, look) == f"{name.upper()} {name} {name}"
            assert printed(session, "echo $stage", language="bash") == name
    assert leftovers.saved_files(Store(tmp_path), ["sample"]) == []


def test_a_damaged_session_of_an_earlier_format_is_kept_as_it_is(tmp_path):
    shutil.copytree(Path(__file__).with_name("sample-v2"), tmp_path, dirs_exist_ok=True)
    folder = Store(tmp_path).folder("sample")
    (path,) = folder.glob("*.state")
    path.write_bytes(damaged := path.read_bytes()[:-1])
    with BuiltInCodeExecutor(state_dir=tmp_path) as executor:
        with pytest.raises(StateError, match=r"not as it was written.*has been kept"):
            executor.session("sample").run("1")
        executor.session("sample").hibernate()
        assert (Manifest.read(folder).format, path.read_bytes()) == (2, damaged)
        executor.session("sample").restart()
    assert [each.read_bytes() for each in folder.glob("set-aside-*/*.state")] == [damaged]


def edit_manifest(folder, **changes):
    path = folder / "session.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def variables(folder):
    """The one file of chunks that a small session has."""
    (path,) = folder.glob("chunks/*")
    return path


def rewrite(folder, old, new):
    """Changes the variables as another writer would, with digests that hold."""
    chunks, part = Chunks(folder / "chunks"), Manifest.read(folder).parts["python"]
    chunks.read_index()
    with chunks.adding() as batch:
        content = [batch.add(chunks.read_document(part.content).replace(old, new))]
    chunks.sweep(lambda: {content[0][0]})
    edit_manifest(folder, parts={"python": part.model_dump() | {"content": content}})


def saved_files(folder):
    return sorted(path.read_bytes() for path in (*folder.glob("*.state"), *folder.glob("chunks/*")))


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    with BuiltInCodeExecutor(state_dir=state) as executor:
        yield executor, Store(state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harm", "message"),
    cases(
        truncated=(lambda f: variables(f).write_bytes(variables(f).read_bytes()[:-9]), "damaged"),
        changed=(lambda f: variables(f).write_bytes(variables(f).read_bytes().replace(b"ow", b"OW")), "damaged"),
        missing=(lambda f: variables(f).unlink(), "is missing"),
        no_manifest=(lambda f: (f / "session.json").unlink(), "is missing"),
        empty_manifest=(lambda f: (f / "session.json").write_text(""), "damaged"),
        wrong_manifest=(lambda f: (f / "session.json").write_text("[]"), "damaged"),
        wrong_time=(lambda f: edit_manifest(f, last_used=1e300), "damaged"),
        newer_manifest=(lambda f: edit_manifest(f, format=4), "newer kernelexec"),
        newer_variables=(lambda f: rewrite(f, b"namespace 2", b"namespace 3"), "format version 3"),
    ),
)
def test_what_cannot_be_opened_is_explained_and_kept(opened, request, harm, message):
    executor, store = opened
    session, folder = executor.session(request.node.name), store.folder(request.node.name)
    run_ok(session, "rows = [1]; open('a', 'w').write('kept')")
    session.hibernate()
    harm(folder)
    before = saved_files(folder)
    executor.manager.sessions()
    store.remove_expired()
    for _ in range(2):
        for attempt in (lambda: session.run("rows"), lambda: session.fork("copy")):
            with pytest.raises(StateError, match=f"{message}.*has been kept"):
                attempt()
        session.hibernate()
    assert saved_files(folder) == before

    session.restart()
    assert printed(session, "print('rows' in dir(), open('a').read())") == "False kept"
    session.close()
    (aside,) = folder.glob("set-aside-*")
    assert saved_files(aside) == before
