"""A script has all that its result depends on, little else, and runs in plain Python."""

import nbclient
import pytest

from kernelexec import CodeExecutorContext, NotFoundError
from support import cases, printed, run_ok

pytestmark = pytest.mark.executors("namespaces")

FRAME = "import pandas as pd; df = pd.DataFrame({'n': [1, 2, 4], 'k': list('aab')})"
SEVEN = cases(
    failed_block=["rows = []\nfor n in (3, 4, 0):\n    12 / n\n    rows.append(n)\nrows.clear()", "answer = sum(rows)"],
    exit=["import sys; n = 7; sys.exit(); n = 8", "answer = n"],
    held_list=["rows = [3]", "box = {'rows': rows}", "rows.append(4)", "answer = sum(box['rows'])"],
    large_view=["import numpy as np; a = np.zeros(10**6, int)", "v = a[5:9]", "a[6] = 7", "answer = v.sum()"],
    view_in_cell=["import numpy as np; a = np.zeros(10**6, int)", "v = a[5:9]; v[1] = 7", "answer = a.sum()"],
    many_records=["rows = [{'n': 0} for _ in range(9999)]", "r = rows[77]", "r['n'] = 7", "answer = rows[77]['n']"],
    iterator=["it = iter([1, 7])", "next(it)", "answer = next(it)"],
    lazy_global=["later = (n * rate for n in [1])", "rate = 7", "answer = next(later)"],
    closure=[
        "def make():\n    s = []\n    return lambda: s.append(1) or len(s)\nf = make()",
        "f()",
        "answer = f() + 5",
    ],
    global_statement=["def put():\n    global n\n    n = 7", "n = 1", "put()", "answer = n"],
    same_value_in_branch=["n = 7", "if len('a') > 5:\n    n = 1", "answer = n"],
    query=[FRAME, "floor = 0", "answer = df.query('n > @floor').n.sum()"],
    held_query=[FRAME, "text = 'n > @floor'", "floor = 0", "answer = df.query(text).n.sum()"],
    held_sql=["import duckdb; q = 'select sum(n) from df'", FRAME, "answer = duckdb.sql(q).fetchall()[0][0]"],
    by_name=["n = 7", "answer = eval('n')"],
    in_place=[FRAME, "df.drop(index=0, inplace=True)", "answer = df.n.sum() + 1"],
    grouping=[FRAME, "g = df.groupby('k')", "df['m'] = df.n", "answer = g.m.sum().sum()"],
    numpy_seed=["import numpy as np", "np.random.seed(0)", "np.random.rand(3)", "answer = np.random.randint(10) + 4"],
    generator=["import numpy as np; rng = np.random.default_rng(1)", "rng.random()", "answer = int(rng.random() * 8)"],
    directory=["import os; os.mkdir('d')", "os.chdir('d')", "answer = 6 + len(os.path.basename(os.getcwd()))"],
    folder=["import os; os.mkdir('d')", "open('d/n', 'w').write('7')", "answer = int(open('d/n').read())"],
    environment=["%env N=7", "import os; answer = int(os.environ['N'])"],
    option=["import decimal", "decimal.setcontext(decimal.Context(1))", "answer = decimal.Decimal(22) / 3"],
    submodule=["import xml.dom", "import xml.sax", "answer = xml.dom.Node.TEXT_NODE + 4"],
    append=["open('n', 'w').write('3')", "open('n', 'a').write('4')", "answer = sum(map(int, open('n').read()))"],
    temporary=[
        "open('/tmp/kx-n', 'w').write('7')",
        "import os; answer = int(open('/tmp/kx-n').read()); os.remove('/tmp/kx-n')",
    ],
    alias_path=["open('/mnt/data/n', 'w').write('7')", "answer = int(open('n').read())"],
    native=[
        FRAME,
        "df.to_parquet('n.pq')",
        "import pyarrow.parquet as pq; answer = sum(pq.read_table('n.pq')['n'].to_pylist())",
    ],
    database=[
        "import sqlite3; c = sqlite3.connect('d'); c.execute('create table t as select 7'); c.close()",
        "import sqlite3; answer = sqlite3.connect('d').execute('select * from t').fetchone()[0]",
    ],
    own_module=[
        "%%writefile own.py\nrows = [3]\ndef add(n): rows.append(n)",
        "import own",
        "own.add(4)",
        "answer = sum(own.rows)",
    ],
    shell=["n = 7", "!echo {n} > a; cp a b", "lines = !cat b", "%time answer = int(lines[0])"],
    text_beside_a_magic=['%precision 3\ntext = """a\nNone\nb"""', "answer = len(text) - 1"],
    async_block=[
        "import contextlib\nasync with contextlib.nullcontext(7) as n:\n    m = n",
        "import asyncio; answer = await asyncio.sleep(0, await asyncio.sleep(0, m))",
    ],
    paths_as_data=["paths = ['/home/user/a.txt', '/etc/b']", "answer = 6 + sum(p.startswith('/home/') for p in paths)"],
    folder_as_data=[
        "paths = ['/home/user/a.txt', '/etc/b.txt']",
        "answer = 5 + sum(p.startswith('/home/user') + ('/home/user/' in p) for p in paths)",
    ],
    folder_as_path_and_text=[
        "import glob; folder = '/mnt/data'; open(folder + '/7', 'w').close()",
        "answer = int(glob.glob(folder + '/7')[0].replace('/mnt/data/', ''))",
    ],
    passing_file=[
        "import os, sqlite3; sqlite3.connect('/mnt/data/gone').execute('create table t(n)')\n"
        "os.remove('/mnt/data/gone'); n = 7",
        "answer = n",
    ],
    other_temporary=[
        "import sqlite3; c = sqlite3.connect('/var/tmp/kx-7'); c.execute('create table t as select 7'); c.close()",
        "import os, sqlite3; answer = sqlite3.connect('/var/tmp/kx-7').execute('select * from t').fetchone()[0]\n"
        "os.remove('/var/tmp/kx-7')",
    ],
    searched_natively=[
        f"{FRAME}; import os; os.mkdir('d')",
        "df.to_parquet('d/part-1.pq')",
        "import pathlib, pyarrow.parquet as pq\n"
        "answer = sum(sum(pq.read_table(p)['n'].to_pylist()) for p in pathlib.Path('d').glob('part-*'))",
    ],
    last_value=["3 + 4", "answer = _"],
    awaited=["import asyncio", "answer = await asyncio.sleep(0, 7)"],
)


@pytest.mark.parametrize("cells", SEVEN)
def test_hidden_dependencies_are_followed(session, alone, cells):
    for code in [cells[0], "unrelated = 1", *cells[1:]]:
        session.run(code)
    assert printed(session, "print(answer)") == "7"
    script = session.script(variable="answer")
    assert alone(session, script, "print(answer)")[0].splitlines()[-1] == "7"
    assert 2 not in script.cells or "eval" in script.code


@pytest.mark.parametrize(
    ("language", "code"), cases(sql=("sql", "FROM '/mnt/data/n.csv'"), bash=("bash", "cat /workspace/n.csv"))
)
def test_other_languages_read_by_absolute_paths_too(session, alone, language, code):
    session.write_file("n.csv", "n\n77\n")
    session.run(code, language)
    script = session.script(cell=1)
    assert script.inputs == ["n.csv"] and "77" in alone(session, script)[0]


def test_dead_ends_are_left_out_of_a_large_analysis(session, alone):
    session.write_file("in/sales.csv", "city,n\n" + "Oslo,1\nLima,2\n" * 100_000)
    needed = {
        "import pandas as pd, matplotlib.pyplot as plt": True,
        "df = pd.read_csv('in/sales.csv')": True,
        "df.describe(); df.sort_values('n').head()": False,
        "df.city.value_counts().plot.bar()": False,
        "part = df[df.n > 1]; part['m'] = 0": False,
        "df['n'] *= 2": True,
        "total = df.nn.sum()": False,
        "df.head().to_csv('out.csv')": False,
        "for n in range(3): total = n": False,
        "by_city = df.groupby('city').n.sum(); by_city.to_csv('out.csv')": True,
    }
    for code in needed:
        session.run(code)
    script = session.script(file="out.csv")
    assert script.cells == [number for number, is_needed in enumerate(needed.values(), 1) if is_needed]
    assert script.inputs == ["in/sales.csv"] and any(each.startswith("pandas==") for each in script.requirements)
    assert (alone(session, script)[1] / "out.csv").read_bytes() == session.read_file("out.csv")
    assert (alone(session, session.script(cell=4))[1] / "chart-1.png").exists()
    assert alone(session, session.script(cell=3))[0].split()[:2] == ["city", "n"]


def test_the_hosts_values_become_input_files(make_executor, alone):
    hostile = "'''\"\"\"\nraise SystemExit"
    with make_executor(tools={"rate": lambda name: {"a": 3, "b": 4}[name]}) as executor:
        session = executor.session("chat")
        executor.execute("1", context=CodeExecutorContext(session_id="chat", variables={"text": hostile}))
        session.set_variable("rows", [1])
        run_ok(session, "rows.append(rate('a') + rate('b')); answer = (rows, len(text))")
        fork = session.fork("fork")
        session.close()
        fork.hibernate()
        script = fork.script(variable="answer")
        assert "SystemExit" not in script.code and len(script.inputs) == 3
        assert alone(fork, script, "print(answer)")[0] == f"([1, 7], {len(hostile)})"
        assert run_ok(fork, "1").notices == []


def test_an_upload_that_a_cell_has_overwritten_is_kept(session, alone):
    session.write_file("n", "7")
    run_ok(session, "n = int(open('n').read()); open('n', 'w').write(str(n + 1))")
    assert alone(session, session.script(variable="n"), "print(n)")[0] == "7"
    assert session.verify(file="n").matches
    session.rerun({1: "n = int(open('n').read()); open('n', 'w').write(str(n + 2))"})
    assert session.read_file("n") == b"9"


@pytest.mark.slow
def test_sql_and_bash_become_python_in_scripts_and_notebooks(session, alone):
    session.write_file("rates.csv", "k,rate\na,1\nb,1\n")
    run_ok(session, FRAME)
    run_ok(session, "CREATE VIEW rates AS FROM 'rates.csv'", language="sql")
    run_ok(session, "FROM rates", language="sql")
    run_ok(session, "CREATE TABLE joined AS\nSELECT n * rate AS m FROM df JOIN rates USING (k)", language="sql")
    run_ok(session, "zero=0", language="bash")
    run_ok(session, "echo $zero > zero.txt", language="bash")
    session.run("1 / 0")
    run_ok(session, "answer = joined.m.sum() + int(open('zero.txt').read()); print(answer)")
    script = session.script(variable="answer")
    output, folder = alone(session, script)
    assert (script.cells, output) == ([1, 2, 4, 5, 6, 8], "7")
    assert all(session.verify(**each).matches for each in ({"variable": "answer"}, {"variable": "joined"}, {"cell": 3}))
    for notebook in (script.to_notebook(), session.to_notebook()):
        nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
        assert notebook.cells[-1].outputs[0].text == "7\n"


def test_lineage_follows_the_state(session):
    run_ok(session, "n = 1")
    session.checkpoint("one")
    run_ok(session, "n += 1")
    session.run("n += 1; import os; os._exit(1)")
    assert (
        session.script(variable="n").cells
        == session.fork(f"{session.session_id}-f").script(variable="n").cells
        == [1, 2]
    )
    session.restore("one")
    run_ok(session, "n += 5")
    session.hibernate()
    assert session.script(variable="n").cells == [1, 4]
    session.restart()
    with pytest.raises(NotFoundError):
        session.script(variable="n")


def test_a_cell_can_ask_for_a_script(session):
    run_ok(session, "a = 1")
    run_ok(session, "b = 2")
    assert printed(session, "%script a").endswith("# Cell 1\na = 1")
    assert "Did you mean 'b'" in printed(session, "%script bb")


@pytest.mark.parametrize("forged", ["{'reads': 5}", "{'bound': ['a\\nraise SystemExit']}", "1 / 0"])
def test_a_forged_trace_puts_no_code_in_a_script(session, alone, forged):
    run_ok(session, "n = 7")
    run_ok(
        session,
        "import sys; kind = next(m for k, m in sys.modules.items() if k.endswith('.tracer')).Tracer\n"
        f"usual, kind.report = kind.report, lambda *_: setattr(kind, 'report', usual) or {forged}",
    )
    assert "SystemExit" not in session.script(variable="n").code
    assert session.script(variable="n").cells == ([1] if "bound" in forged else [1, 2])
