import pytest

from kernelexec import NotFoundError
from support import cases, printed, run_ok


def test_an_exception_keeps_what_came_before(session):
    run_ok(session, "def share(n):\n    return 1 / n")
    result = session.run("mine = 1\nprint('before')\nshare(0)")
    assert (result.status, result.exit_code, result.state, result.output) == ("error", 1, "kept", "before\n")
    assert result.errors.splitlines() == [
        "Traceback (most recent call last):",
        '  File "<cell 2>", line 3, in <module>',
        "    share(0)",
        '  File "<cell 1>", line 2, in share',
        "    return 1 / n",
        "ZeroDivisionError: division by zero",
    ]
    assert printed(session, "mine") == "1"


def test_a_library_contributes_only_its_last_frame(session):
    errors = session.run("import pandas\npandas.DataFrame({'a': [1]})['b']").errors
    assert errors.count("File ") == 2 and '"pandas/' in errors and errors.endswith("KeyError: 'b'\n")
    assert len(errors) < 400


@pytest.mark.whole_on("namespaces")
@pytest.mark.parametrize(
    ("code", "name", "mentions"),
    cases(
        syntax=("x = 1\ny = (", "SyntaxError", "line 2"),
        indentation=("if True:\nx = 1", "IndentationError", "line 2"),
        outside_function=("return 1", "SyntaxError", "outside function"),
        line_after_blanks=("\n\n!true\n1 / 0", "ZeroDivisionError", "line 4"),
        recursion=("def f(): g()\ndef g(): f()\nf()", "RecursionError", "frames omitted"),
        chained=("try: {}['first']\nexcept KeyError as e: raise OSError from e", "OSError", "KeyError: 'first'"),
        group=("raise ExceptionGroup('all', [OSError('inner')])", "ExceptionGroup", "OSError: inner"),
        base=("raise GeneratorExit('odd')", "GeneratorExit", "odd"),
        own_interrupt=("raise KeyboardInterrupt", "KeyboardInterrupt", "line 1"),
        unprintable=("class E(Exception): __str__ = None\nraise E", "E", "line 2"),
        broken_repr=("class A:\n    def __repr__(self): 1 / 0\nA()", "ZeroDivisionError", "__repr__"),
        coloured=("raise OSError(chr(27) + '[31mred')", "OSError", "OSError: red"),
        awaited=("async def f(): 1 / 0\nawait f()", "ZeroDivisionError", "in f"),
        timed=("%time 1 / 0", "ZeroDivisionError", "division"),
        unknown_magic=("%nonsense", "UsageError", "%nonsense"),
    ),
)
def test_failures_are_named_plainly(session, code, name, mentions):
    result = session.run(code)
    assert (result.status, result.exit_code, result.error.name) == ("error", 1, name)
    assert mentions in result.errors and len(result.errors) < 1200
    assert not any(noise in result.errors for noise in ("\x1b", "IPython", "kernelexec"))


@pytest.mark.parametrize("code", ["!exit 3\nprint('on')", "%%bash\necho on\nexit 3"])
def test_a_failed_command_fails_the_cell_with_its_code(session, code):
    result = session.run(code)
    assert (result.status, result.exit_code, result.output) == ("error", 3, "on\n")


def test_a_threads_exception_is_no_failure(session):
    code = "import threading\nt = threading.Thread(target=lambda: 1 / 0); t.start(); t.join()"
    assert "ZeroDivisionError" in run_ok(session, code).stderr


def test_a_huge_message_is_cut(fragile_session):
    result = fragile_session.run("raise ValueError('x' * 10**7)")
    assert result.truncated and max(len(result.errors), len(result.error.value)) <= 2000


def test_one_error_catches_whatever_is_missing(session):
    for call in (session.read_file, session.get_variable, session.restore, session.job, session.process):
        with pytest.raises(NotFoundError, match="nothing"):
            call("nothing")
