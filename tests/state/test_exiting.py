"""A session that ends on purpose finishes its files and runs its exit handlers, as a program does."""

import bz2
import gzip
import logging
import lzma
import tarfile
import time
import uuid
import zipfile

import pandas as pd
import pytest

from kernelexec import BuiltInCodeExecutor
from support import crash, printed, run_ok

OPEN_FILES = """
import bz2, gzip, io, lzma, tarfile, zipfile, pandas as pd, pyarrow as pa, pyarrow.parquet as pq
frame = pd.DataFrame({'n': [1, 2]})
archive = zipfile.ZipFile('a.zip', 'w'); archive.writestr('a', 'one')
nested = zipfile.ZipFile('b.zip', 'w'); member = io.TextIOWrapper(nested.open('a', 'w')); member.write('one')
texts = [module.open(f'a.{module.__name__}', 'wt') for module in (gzip, bz2, lzma)]
for each in texts: each.write('one')
tars = [tarfile.open(f'{at}.tar', mode) for at, mode in enumerate(('w', 'w:gz', 'w|xz'))]
for each in tars: each.addfile(tarfile.TarInfo('a'))
table = pa.Table.from_pandas(frame)
parquet = pq.ParquetWriter('a.parquet', table.schema); parquet.write_table(table)
books = [pd.ExcelWriter(f'{engine}.xlsx', engine) for engine in ('openpyxl', 'xlsxwriter')]
for each in books: frame.to_excel(each)
"""
NOTE = "import atexit\ndef note(text):\n    with open('notes', 'a') as file: file.write(text)\n"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture
def folder(shared):
    for each in shared.iterdir():
        each.unlink()
    return shared


@pytest.fixture(scope="module")
def plain(shared):
    with BuiltInCodeExecutor(working_directory=shared) as executor:
        yield executor


@pytest.fixture(scope="module")
def durable(shared, tmp_path_factory):
    with BuiltInCodeExecutor(working_directory=shared, state_dir=tmp_path_factory.mktemp("state")) as executor:
        yield executor


def open_in(executor):
    return executor.session(uuid.uuid4().hex)


def assert_whole(folder):
    assert [zipfile.ZipFile(folder / name).read("a") for name in ("a.zip", "b.zip")] == [b"one"] * 2
    for module in (gzip, bz2, lzma):
        assert module.decompress((folder / f"a.{module.__name__}").read_bytes()) == b"one"
    for at in range(3):
        with tarfile.open(folder / f"{at}.tar") as tar:
            assert tar.getnames() == ["a"]
    assert (folder / "0.tar").stat().st_size == tarfile.RECORDSIZE
    assert pd.read_parquet(folder / "a.parquet").n.tolist() == [1, 2]
    for engine in ("openpyxl", "xlsxwriter"):
        assert pd.read_excel(folder / f"{engine}.xlsx").n.tolist() == [1, 2]


@pytest.mark.parametrize("how", ["close", "restart", "hibernate"])
def test_files_are_finished_after_the_exit_handlers(plain, durable, folder, how):
    session = open_in(durable if how == "hibernate" else plain)
    run_ok(session, OPEN_FILES + NOTE + "atexit.register(note, 'b'); atexit.register(note, text='a')")
    run_ok(session, "atexit.register(lambda: archive.writestr('last', '')); atexit.register(print)")
    getattr(session, how)()
    assert_whole(folder)
    assert zipfile.ZipFile(folder / "a.zip").namelist() == ["a", "last"]
    assert (folder / "notes").read_text() == "ab"


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"kernel": "python3"}, {"isolation": "portable"}, {"max_sessions": 1}], ids=str)
def test_other_kernels_finish_too(folder, options):
    with BuiltInCodeExecutor(working_directory=folder, **options) as executor:
        run_ok(executor.session("a"), OPEN_FILES + NOTE + "atexit.register(note, 'a')")
        run_ok(executor.session("b"), "1")
    assert_whole(folder)
    assert (folder / "notes").read_text() == "a"


def test_destructors_run_at_the_end(plain, folder):
    with open_in(plain) as session:
        run_ok(session, NOTE + "class Log:\n    def __del__(self): note('gone')\nlog = Log(); log")
        run_ok(
            session, "import weakref; weakref.finalize(log, note, 'final '); atexit.unregister(atexit.register(exit))"
        )
    assert (folder / "notes").read_text() == "final gone"


def test_what_was_saved_goes_on_after_it_was_finished(durable, folder):
    session = open_in(durable)
    run_ok(session, OPEN_FILES + "frame.to_excel(books[0], sheet_name='dropped')")
    run_ok(session, NOTE + "import tempfile; kept = tempfile.NamedTemporaryFile(), tempfile.TemporaryDirectory()")
    run_ok(session, "class Log:\n    def __del__(self): note('gone')\nlog = Log(); atexit.register(note, 'once')")
    assert "`note`" in " ".join(session.hibernate())
    run_ok(session, "archive.writestr('b', ''); tars = None; del books[0].book['dropped']; books[1].sheets")
    assert printed(session, "import os; [os.path.exists(each.name) for each in kept]") == "[True, True]"
    session.close()
    assert_whole(folder)
    assert zipfile.ZipFile(folder / "a.zip").namelist() == ["a", "b"]
    assert pd.ExcelFile(folder / "openpyxl.xlsx").sheet_names == ["Sheet1"]
    assert (folder / "notes").read_text() == "once"


def test_an_abandoned_writer_does_not_ruin_a_later_file(plain, folder):
    with open_in(plain) as session:
        run_ok(session, OPEN_FILES + "pd.DataFrame({'n': [3]}).to_excel('openpyxl.xlsx')")
    assert pd.read_excel(folder / "openpyxl.xlsx").n.tolist() == [3]


def test_discarded_workers_and_snapshots_run_nothing(plain, folder):
    with open_in(plain) as session:
        run_ok(session, NOTE + "atexit.register(note, 'kept')")
        session.checkpoint("start")
        run_ok(session, "atexit.register(note, 'undone')")
        session.undo()
        crash(session, "atexit.register(note, 'crashed')")
        session.run("atexit.register(note, 'atomic'); 1 / 0", atomic=True)
        session.restore("start")
        assert not (folder / "notes").exists()
    assert (folder / "notes").read_text() == "kept"


@pytest.mark.slow
def test_a_handler_that_fails_or_hangs_costs_neither_the_others_nor_the_files(plain, folder, caplog):
    session = open_in(plain)
    run_ok(session, OPEN_FILES + "import atexit, time; atexit.register(print, 'bye')")
    run_ok(session, "atexit.register(time.sleep, 600); atexit.register(int, 'x')")
    began = time.monotonic()
    with caplog.at_level(logging.INFO, "kernelexec.exit"):
        session.close()
    assert time.monotonic() - began < 15
    assert_whole(folder)
    assert all(text in caplog.text for text in ("bye", "`sleep` was stopped after 5 s", "`int` failed: ValueError"))


def test_an_ordinary_session_is_not_asked_to_finish(plain):
    with open_in(plain) as session:
        run_ok(
            session,
            "import pandas as pd, requests, tempfile; pd.Series([1]).to_csv('a'); tempfile.TemporaryDirectory()",
        )

        async def unfinished(core):
            return core.runtime.kernel.unfinished

        assert not session._handle.submit(unfinished).result()


def test_javascripts_exit_listeners_run(plain, folder, javascript):
    with open_in(plain) as session:
        run_ok(session, "process.on('exit', () => require('fs').writeFileSync('notes', 'a')); 1", language="javascript")
    assert (folder / "notes").read_text() == "a"


@pytest.mark.parametrize("how", ["close", "hibernate"])
def test_arrow_writers_are_finished_once_and_ruin_no_later_file(plain, durable, folder, how):
    session = open_in(durable if how == "hibernate" else plain)
    code = """
import pyarrow as pa, pyarrow.orc
table = pa.table({'n': [1, 2]})
sinks = ['path', open('file', 'wb'), pa.OSFile('native', 'wb'), open('closed', 'wb'), 'replaced']
writers = [*(pa.ipc.new_file(each, table.schema) for each in sinks), pa.ipc.new_stream('stream', table.schema)]
for each in writers: each.write_table(table)
orc = pa.orc.ORCWriter('orc'); orc.write(table)
with writers[3]: pass
with open('replaced', 'w') as file: file.write('newer')
"""
    run_ok(session, code)
    getattr(session, how)()
    assert len({(folder / name).read_bytes() for name in ("path", "file", "native", "closed")}) == 1
    assert pd.read_feather(folder / "path").n.tolist() == pd.read_orc(folder / "orc").n.tolist() == [1, 2]
    assert (folder / "stream").read_bytes().endswith(b"\xff" * 4 + bytes(4))
    assert (folder / "replaced").read_text() == "newer"


def test_a_session_that_has_changed_json_is_saved_and_shows_values(durable):
    with open_in(durable) as session:
        run_ok(session, "import json; json.JSONEncoder.item_separator = ';'; json.dumps = json.loads = None; n = 1")
        session.hibernate()
        result = run_ok(session, "display({'application/json': [n, 'é']}, raw=True)")
        assert result.displays[0].data == {"application/json": [1, "é"]}
