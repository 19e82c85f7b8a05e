import asyncio
import base64
import gzip
import io
import os
import time

import pytest

from kernelexec import (
    CodeExecutorContext,
    PathError,
    WorkspaceError,
    WorkspaceFileExistsError,
    WorkspaceFileNotFoundError,
    WorkspaceIsADirectoryError,
)
from kernelexec.operations.files import PART_BYTES
from support import begun, picture, printed, run_ok, told


def changes(session, code, **options):
    return {file.path: file.change for file in run_ok(session, code, **options).files}


def test_each_cell_reports_its_own_changes(session):
    assert changes(session, "!mkdir d; echo 1 > d/a; echo 1 > b") == {"d/a": "created", "b": "created"}
    assert changes(session, "!echo 2 > d/a; mv b c") == {"d/a": "modified", "b": "deleted", "c": "created"}
    assert changes(session, "!cat c; touch brief; rm brief") == {}


def test_a_file_comes_with_its_content_unless_it_is_large(session):
    result = session.run("!printf a,b > résumé.csv; head -c 6000000 /dev/zero > large; false")
    large, small = sorted(result.files, key=lambda file: file.path)
    assert (small.path, small.mime_type, base64.b64decode(small.data)) == ("résumé.csv", "text/csv", b"a,b")
    assert (large.size, large.data) == (6_000_000, None)
    assert session.read_file("large") == bytes(6_000_000)


def test_the_callers_files_arrive_and_are_not_echoed(session):
    session.write_file("in/a.txt", "é\r\n")
    result = run_ok(session, "open('in/a.txt', 'rb').read()", input_files={"b.png": picture()})
    assert (result.output, result.files, result.images) == ("b'\\xc3\\xa9\\r\\n'\n", [], [])
    assert sorted(file.path for file in session.list_files()) == ["b.png", "in/a.txt"]


def test_paths_stay_relative_to_the_workspace_after_chdir(session):
    run_ok(session, "import os\nos.mkdir('d'); os.chdir('d')")
    assert changes(session, "!touch a") == {"d/a": "created"}


def test_a_callers_directory_is_made_used_and_kept(executor, context, tmp_path):
    context = CodeExecutorContext(context.session_id, working_directory=tmp_path / "my work")
    executor.execute("!echo 1 > a", context=context)
    executor.manager.delete(context.session_id)
    assert (tmp_path / "my work" / "a").read_text() == "1\n"


@pytest.mark.slow
def test_a_huge_directory_says_that_tracking_was_cut_short(executor, session, tmp_path):
    for number in range(11_000):
        (tmp_path / str(number)).touch()
    result = executor.execute("1", context=CodeExecutorContext(session.session_id, working_directory=tmp_path))
    assert result["files"] == [] and told(result, "files")
    assert printed(session, "import os\nlen(os.listdir())") == "11000"


@pytest.mark.also_remote
def test_files_are_made_moved_and_deleted_with_errors_that_differ(session):
    session.make_directory("a/b/")
    session.make_directory("/workspace/a")
    session.write_file("a/b/c.csv", "1,2")
    session.move_file("a", "d/e")
    file, folder = session.file_info("/mnt/data/d/e/b/c.csv"), session.file_info(".")
    assert (file.path, file.kind, file.size, file.mime_type) == ("d/e/b/c.csv", "file", 3, "text/csv")
    assert folder.kind == "directory" and abs(file.modified.timestamp() - time.time()) < 600
    refusals = {
        WorkspaceFileNotFoundError: [
            ("read_file", "a"),
            ("file_info", "a"),
            ("delete_file", "a"),
            ("move_file", "a", "z"),
        ],
        WorkspaceIsADirectoryError: [
            ("read_file", "d"),
            ("write_file", "d", ""),
            ("delete_file", "d"),
            ("move_file", file.path, "d"),
        ],
        WorkspaceFileExistsError: [("make_directory", file.path)],
        PathError: [
            ("file_info", "/etc/passwd"),
            ("delete_file", "."),
            ("move_file", "d", "../d"),
            ("make_directory", "/usr/x"),
        ],
    }
    for error, calls in refusals.items():
        for method, *arguments in calls:
            with pytest.raises(error) as raised:
                getattr(session, method)(*arguments)
            assert raised.type is error
    session.delete_file("d", recursive=True)
    assert session.command("ls -A").stdout == b""


@pytest.mark.also_remote
def test_a_file_call_takes_a_path_in_the_temporary_folder(session, executor_kind):
    if executor_kind in ("local", "landlock", "portable"):
        with pytest.raises(PathError, match="outside the workspace"):
            session.write_file("/tmp/kernelexec-test.csv", "1")
        return
    session.write_file("/tmp/a/early.csv", "1")
    run_ok(session, "1")
    session.write_file("/tmp/home/late.csv", "2")
    result = run_ok(session, "!cat /tmp/a/early.csv ~/late.csv; ln -s /etc /tmp/link")
    assert (result.output, result.notices) == ("12", [])
    session.move_file("/tmp/a/early.csv", "moved.csv")
    assert (session.read_file("moved.csv"), session.file_info("/tmp/link").kind) == (b"1", "link")
    for path in ("/tmp/link/passwd", "/tmp/../etc/passwd"):
        with pytest.raises(PathError):
            session.read_file(path)
    with pytest.raises(PathError, match="needs"):
        session.delete_file("/tmp/home", recursive=True)


@pytest.mark.also_remote
def test_file_calls_beside_a_cell_are_not_the_cells(session):
    session.write_file("old", "1")
    job = begun(session, "open('own', 'w').close()")
    session.write_file("in/upload", "2")
    session.delete_file("old")
    session.write_file("go", "")
    assert [file.path for file in job.wait().files] == ["own"]
    session.undo()
    session.delete_file("go")
    run_ok(session, "open('both', 'w').close()")
    session.write_file("both", "the host's")
    session.undo()
    assert session.read_file("both") == b"the host's"
    session.delete_file("both")

    job = begun(session, "open('in/next', 'w').write('spoilt'); os._exit(1)")
    session.command("touch in/taken-back")
    session.make_directory("in")
    session.move_file("in/upload", "in/next")
    session.write_file("go", "")
    assert job.wait().state == "rolled_back"
    assert [file.path for file in session.list_files()] == ["go", "in/next"] and session.read_file("in/next") == b"2"


@pytest.mark.also_remote
def test_a_large_file_travels_in_parts_both_ways(executor, session, tmp_path):
    class Failing(io.BytesIO):
        def read(self, size):
            return super().read(size) or 1 / 0

    async def round_trip(session):
        await session.write_file("copy", session.stream_file("big"))
        return await session.download_file("copy", copy)

    data, copy = os.urandom(2 * PART_BYTES + 5), io.BytesIO()
    (tmp_path / "source").write_bytes(data)
    session.write_file("big", tmp_path / "source")
    with pytest.raises(ZeroDivisionError):
        session.write_file("big", Failing(bytes(len(data))))
    assert session.download_file("big", tmp_path / "new" / "target") == len(data)
    assert (tmp_path / "new" / "target").read_bytes() == data
    assert asyncio.run(round_trip(executor.async_session(session.session_id))) == len(data) and copy.getvalue() == data
    with pytest.raises(WorkspaceError, match="'rb'"):
        session.write_file("text", io.StringIO("a"))

    parts = session.stream_file("big")
    next(parts)
    session.write_file("big", bytes(len(data)))
    with pytest.raises(WorkspaceError, match="changed"):
        next(parts)


@pytest.mark.also_remote
def test_a_call_with_no_context_returns_large_files_and_names_what_is_past_its_limit(executor):
    code = "for name, size in dict(a=6, b=83, c=84).items(): open(name, 'wb').write(name.encode() * (size << 20))"
    result = executor.execute(code)
    contents = {file["path"]: file["data"] and base64.b64decode(file["data"]) for file in result["files"]}
    assert (contents["a"] == b"a" * (6 << 20), contents["b"] == b"b" * (83 << 20), contents["c"]) == (True, True, None)
    assert "'c'" in told(result, "files") and "'b'" not in told(result, "files")


@pytest.mark.also_remote
def test_a_call_with_no_context_ends_as_a_program_does(executor):
    result = executor.execute(
        "import atexit, gzip, threading; file = gzip.open('a.gz', 'wt'); atexit.register(print, 'bye')\n"
        "threading.Timer(0.2, lambda: print(file.write('late'))).start()"
    )
    assert (result["output"], result["notices"]) == ("4\nbye\n", [])
    assert gzip.decompress(base64.b64decode(result["files"][0]["data"])) == b"late"
