"""What the random sessions do not try: effects, settings, other languages, folders and faults."""

import threading

import pytest

from kernelexec import Mount, RerunError, UnsupportedError
from support import cases, printed, run_ok, wait_until

pytestmark = pytest.mark.executors("namespaces")


def ran(results):
    return [each.execution_count for each in results]


def test_only_what_can_be_affected_runs(session):
    for code in ["import math; rows = [1]; A = 1; B = 2", "print(rows)", "a = A", "b = math.exp(B)", "rows.append(a)"]:
        run_ok(session, code)
    assert ran(session.rerun({3: "a = A + 1"})) == [1, 3, 5]
    assert ran(session.rerun({1: "import math; rows = [1]; A = 5; B = 2"})) == [1, 2, 3, 5]
    assert printed(session, "rows") == "[1, 6]"
    assert [cell.source for cell in session.to_notebook().cells][2] == "a = A + 1"
    assert "a = A + 1\nb = math" in printed(session, "%history")


def test_a_tool_is_called_again_only_when_asked(make_executor):
    sent = []
    with make_executor(tools={"send": sent.append}) as executor:
        session = executor.session("chat")
        for code in ["n = 1", "if n > 1: send(n)", "m = 0; send(m)"]:
            run_ok(session, code)
        for refused in (lambda: session.rerun({1: "n = 2"}), lambda: session.verify(variable="m")):
            with pytest.raises(RerunError, match=r"send.*repeat_effects"):
                refused()
        assert (sent, session.get_variable("n")) == ([0], 1)
        session.rerun({1: "n = 2"}, repeat_effects=True)
        assert session.verify(variable="m", repeat_effects=True).matches and sent == [0, 2, 0]


def test_a_mount_is_an_input_and_to_write_there_is_an_effect(make_executor, tmp_path):
    (tmp_path / "in").write_text("1")
    with make_executor(mounts=[Mount(path=tmp_path, target="/data", writable=True)]) as executor:
        session = executor.session("chat")
        run_ok(session, "n = open('/data/in').read()")
        (tmp_path / "in").write_text("22")
        assert session.script(variable="n").inputs == ["/data/in"] and ran(session.rerun()) == [1]
        run_ok(session, "open('/data/out', 'w').write(n)")
        with pytest.raises(RerunError, match="/data/out"):
            session.rerun({1: "n = '3'"})
        assert (tmp_path / "out").read_text() == "22"


def test_settings_are_as_they_were_at_each_cell(session):
    for code in ["import os; n = 1", "open('a', 'w').write(str(n))", "os.mkdir('d'); os.chdir('d')", "m = n"]:
        run_ok(session, code)
    session.rerun({1: "import os; n = 2"})
    assert [file.path for file in session.list_files()] == ["a"] and session.read_file("a") == b"2"
    assert printed(session, "m, os.path.basename(os.getcwd())") == "(2, 'd')"


def test_duckdbs_default_connection_starts_afresh(session):
    for code in [
        "import duckdb; duckdb.sql('create table t (n int)')",
        "query = 'insert into t values (1)'",
        "duckdb.execute(query)",
        "rows = duckdb.sql('from t').fetchall()",
    ]:
        run_ok(session, code)
    assert session.script(variable="rows").cells == [1, 2, 3, 4]
    session.rerun({2: "query = 'insert into t values (2)'"})
    assert session.get_variable("rows") == [(2,)]


def test_a_log_is_opened_again(session):
    for code in [
        "n = 1",
        "import logging; logging.basicConfig(filename='log', format='%(message)s')",
        "logging.error(n)",
    ]:
        run_ok(session, code)
    session.rerun({1: "n = 2"})
    assert session.read_file("log") == b"2\n"


def test_a_further_upload_is_found_by_a_pattern(session):
    session.write_file("month-1.txt", "1")
    run_ok(session, "import glob; total = sum(int(open(each).read()) for each in glob.glob('month-*.txt'))")
    session.write_file("month-2.txt", "2")
    assert ran(session.rerun()) == [1] and session.get_variable("total") == 3
    assert session.rerun() == []


@pytest.mark.parametrize(
    ("search", "upload"),
    cases(
        in_folder=("Path('d').glob('month-*')", "d/month-2"),
        joined=("glob.glob(os.path.join('d', '*'))", "d/b"),
        rooted=("glob.glob('m[ao]*', root_dir='d')", "d/may"),
        below=("Path('d').rglob('month-*')", "d/new/er/month-2"),
        no_deeper=("glob.glob('d/**/month-*', recursive=True)", "d/month-2"),
        walked=("(name for _, _, names in os.walk('d') for name in names)", "d/new/b"),
        beside_a_question=("(name for name in os.listdir('d') if name != 'is it so?')", "d/b"),
        iterated=("Path('d').iterdir()", "d/b"),
    ),
)
def test_a_further_upload_is_found_however_files_are_searched(session, search, upload):
    session.write_file("d/month-1", "")
    run_ok(session, f"import glob, os; from pathlib import Path; count = len(list({search}))")
    session.write_file("elsewhere", "")
    assert session.rerun() == []
    session.write_file(upload, "")
    assert ran(session.rerun()) == [1] and session.get_variable("count") == 2
    assert session.rerun() == []


def test_a_cell_with_its_own_env_runs_again_once_edited(session):
    session.run("import os; n = os.environ['N']", env={"N": "1"})
    assert ran(session.rerun({1: "n = '2'"})) == [1] and session.get_variable("n") == "2"


def test_the_hosts_value_is_set_again(session):
    session.set_variable("rows", [1])
    run_ok(session, "rows.append(2)")
    session.rerun({1: "rows.append(3)"})
    assert session.get_variable("rows") == [1, 3]


@pytest.mark.parametrize("ending", ["1 / 0", "import os; os._exit(1)", "while True: pass"])
def test_a_failure_leaves_a_working_directory_and_sql_as_they_were(make_executor, tmp_path, ending):
    with make_executor(working_directory=tmp_path, timeout=30) as executor:
        session = executor.session("chat")
        run_ok(session, "open('n.csv', 'w').write('n\\n1\\n')")
        run_ok(session, "CREATE TABLE t AS FROM 'n.csv'", language="sql")
        run_ok(session, "n = int(t.n.sum())")
        edits = {1: "open('n.csv', 'w').write('n\\n2\\n'); open('new', 'w').close()", 3: f"print(t); {ending}"}
        if "while" in ending:
            edits[3] = f"open('begun', 'w').close()\n{ending}"
            threading.Thread(target=lambda: wait_until((tmp_path / "begun").exists) or session.interrupt()).start()
        with pytest.raises(RerunError):
            session.rerun(edits)
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"n.csv": "n\n1\n"}
        result = run_ok(session, "n, int(t.n.sum())")
        assert (result.output, result.state, result.notices) == ("(1, 1)\n", "kept", [])


def test_without_snapshots_there_is_no_rerun_but_all_the_rest(make_executor):
    with make_executor(undo_depth=0, max_sessions=1) as executor:
        session = executor.session("chat")
        run_ok(session, "n = 1")
        with pytest.raises(UnsupportedError, match="undo_depth"):
            session.rerun({1: "n = 2"})
        assert session.verify(variable="n").matches and session.peek("n").output == "1\n"
