"""Preloaded libraries save time, and change nothing else that a cell can see."""

import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernelexec import (
    BuiltInCodeExecutor,
    ClosedError,
    CodeTool,
    OptionError,
    UnsafeLocalCodeExecutor,
    UnsupportedError,
)
from support import cases, crash, printed, run_ok, wait_until

# An audit hook hears of each module whose code is really run.
COUNT_RUNS = """
import sys
ran = []
sys.addaudithook(lambda event, given: event == 'exec' and ran.append(getattr(given[0], 'co_filename', '')))
"""


def runs_of(session, package, code):
    return int(printed(session, f"{COUNT_RUNS}{code}\nsum('/{package}/' in each for each in ran)"))


class TestByDefault:
    def test_an_analysis_library_is_there_already(self, session):
        assert runs_of(session, "sklearn", "import seaborn, scipy.stats, sklearn.ensemble") == 0
        code = "model = sklearn.ensemble.RandomForestRegressor(4, n_jobs=2).fit([[0], [1]], [3, 3])"
        run_ok(session, code)
        crash(session)
        assert printed(session, "print(model.predict([[1]]), scipy.stats.norm.cdf(0))") == "[3.] 0.5"

    def test_statsmodels_is_there_too_and_still_reads_polars(self, session):
        assert runs_of(session, "statsmodels", "import statsmodels.api as sm") == 0
        assert printed(session, "'polars' in sys.modules") == "False"
        code = "import polars as pl; table = pl.DataFrame({'x': [1.0, 2.0, 3.0], 'y': [2.0, 4.0, 6.0]})\n"
        code += "sm.OLS(table['y'], table.select('x')).fit().params.round(6).to_dict()"
        assert printed(session, code) == "{'x': 2.0}"

    def test_it_shows_only_once_it_is_imported(self, session):
        code = "import sys, warnings; 'sklearn' in sys.modules, any('scipy' in str(each) for each in warnings.filters)"
        assert printed(session, code) == "(False, False)"
        assert printed(session, f"import sklearn.metrics\n{code}") == "(True, True)"

    def test_a_file_in_the_workspace_replaces_it(self, session):
        session.write_file("yaml.py", "mine = True")
        assert printed(session, "import yaml; yaml.mine") == "True"

    def test_a_variable_that_it_reads_on_import_takes_effect(self, session):
        code = "import os; os.environ['SKLEARN_WORKING_MEMORY'] = '7'\nimport sklearn.linear_model as models, sklearn\n"
        code += "print(sklearn.get_config()['working_memory'], models.Ridge(0).fit([[0], [1]], [0, 2]).coef_.round())"
        assert printed(session, code) == "7 [2.]"

    def test_sessions_draw_different_numbers(self, executor, session):
        code = "import sympy, scipy.stats; print(sympy.randprime(1, 10**15), scipy.stats.norm.rvs())"
        with executor.session(uuid.uuid4().hex) as other:
            assert not set(printed(session, code).split()) & set(printed(other, code).split())

    def test_a_session_that_began_with_plain_code_can_import_it_too(self, session):
        run_ok(session, "x = 1")
        assert runs_of(session, "networkx", "import networkx") > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", [BuiltInCodeExecutor, UnsafeLocalCodeExecutor])
def test_named_modules_are_imported_and_not_charged(kind, tmp_path):
    (tmp_path / "large.py").write_text("table = b'x' * 150 * 2**20")
    (tmp_path / "threaded.py").write_text(
        "import threading\nthread = threading.Thread(target=threading.Event().wait, daemon=True)\nthread.start()"
    )
    options = {"preload": ["large", "threaded"], "env": {"PYTHONPATH": str(tmp_path)}, "max_memory": 100}
    with kind(**options, **({"mounts": [tmp_path]} if kind is BuiltInCodeExecutor else {})) as executor:
        executor.manager.warm_up()
        code = "import sys; len(sys.modules['large'].table) >> 20, sys.modules['threaded'].thread.is_alive()"
        assert printed(executor.session("a"), code) == "(150, True)"


@pytest.mark.slow
@pytest.mark.parametrize("make", [CodeTool, lambda executor: executor.session("a")], ids=["tool", "session"])
def test_preloading_begins_before_any_code_comes(make, tmp_path):
    (tmp_path / "early.py").write_text(f"open({str(tmp_path / 'begun')!r}, 'w').close()")
    with UnsafeLocalCodeExecutor(preload=["early"], env={"PYTHONPATH": str(tmp_path)}) as executor:
        make(executor)
        wait_until((tmp_path / "begun").exists)


@pytest.mark.slow
def test_a_module_that_cannot_be_preloaded_is_named_and_sessions_work():
    with BuiltInCodeExecutor(preload=["no_such_module"]) as executor:
        with pytest.raises(OptionError, match="no_such_module could not be imported"):
            executor.manager.warm_up()
        assert printed(executor.session("a"), "1 + 1") == "2"


@pytest.mark.parametrize(
    ("options", "error"),
    cases(
        a_string=({"preload": "scipy"}, OptionError),
        a_distribution=({"preload": ["scikit-learn"]}, OptionError),
        a_kernelspec=({"preload": ["scipy"], "kernel": "python3"}, UnsupportedError),
    ),
)
def test_a_bad_preload_is_refused_at_once(options, error):
    with pytest.raises(error, match="preload"):
        UnsafeLocalCodeExecutor(**options)


@pytest.mark.slow
def test_an_install_without_bytecode_is_compiled_once(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (library,) = tmp_path.glob("lib/python*/site-packages")
    (library / "outer.pth").write_text(str(Path(pytest.__file__).parent.parent))
    (library / "uncompiled.py").write_text("answer = 42")
    code = "import sys\nsys.addaudithook(lambda event, given: event == 'compile' and 'uncompiled' in str(given[1]) "
    code += "and print('compiled'))\nimport uncompiled; uncompiled.answer"
    with BuiltInCodeExecutor(python=tmp_path) as executor:
        assert printed(executor.session("a"), code) == "compiled\n42"
        wait_until(lambda: list(library.glob("__pycache__/uncompiled.*.pyc")))
        assert printed(executor.session("b"), code) == "42"


@pytest.mark.slow
def test_closing_does_not_wait_for_the_preloading(tmp_path):
    (tmp_path / "endless.py").write_text(
        f"import signal\nopen({str(tmp_path / 'begun')!r}, 'w').close()\nsignal.pause()"
    )
    with ThreadPoolExecutor(1) as pool:
        with UnsafeLocalCodeExecutor(preload=["endless"], env={"PYTHONPATH": str(tmp_path)}) as executor:
            warming = pool.submit(executor.manager.warm_up)
            wait_until((tmp_path / "begun").exists)
            assert printed(executor.session("a"), "1 + 1") == "2"
        assert isinstance(warming.exception(), ClosedError)
