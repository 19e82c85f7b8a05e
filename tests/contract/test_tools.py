"""Host functions, called from cells."""

import asyncio
import contextvars
import functools
import threading
import uuid

import pandas as pd
import pytest

from kernelexec import CodeExecutorContext, OptionError, UnsafeLocalCodeExecutor, UnsupportedError
from support import run_ok

user = contextvars.ContextVar("user", default="nobody")
together = threading.Barrier(4)
release = threading.Event()


class QuotaError(ValueError):
    pass


def lookup(city: str, limit: int = 2, *, client=threading.Lock()) -> pd.DataFrame:  # noqa: B008
    """Sales in a city."""
    return pd.DataFrame({"city": pd.Categorical([city] * limit)})


def fail(kind):
    raise {"key": KeyError("k"), "own": QuotaError("over quota"), "exit": SystemExit(3), "stop": StopIteration()}[kind]


async def fetch(number):
    await asyncio.sleep(0)
    return number * 2, user.get(), id(asyncio.get_running_loop())


TOOLS = {
    "lookup": lookup,
    "fail": fail,
    "fetch": fetch,
    "echo": lambda value: value,
    "meet": lambda: together.wait(30),
    "hang": lambda: release.wait(60),
    "leak": threading.Lock,
    "keyed": functools.partial(lambda text, key: len(key), key="secret"),
}


@pytest.fixture(scope="module")
def executor(make_executor):
    release.clear()
    with make_executor(tools=TOOLS) as opened:
        yield opened
    release.set()


@pytest.fixture
def session(executor):
    with executor.session(uuid.uuid4().hex) as opened:
        yield opened


def test_frames_cross_both_ways(session):
    result = run_ok(session, "frame = echo(lookup('Oslo', limit=3)); print(frame.city.dtype, len(frame))")
    assert result.output == "category 3\n"
    assert [each.name for each in session.variables()] == ["frame"]


def test_the_signature_and_docstring_come_along_but_no_credentials(session):
    output = run_ok(
        session, "import inspect; print(inspect.signature(lookup), lookup.__doc__, inspect.signature(keyed))"
    ).output
    assert output.startswith("(city: str, limit: int = 2, *, client=...) -> pandas")
    assert output.endswith("Sales in a city. (text)\n")
    assert run_ok(session, "keyed('a')").output == "6\n"
    assert "unexpected keyword" in session.run("keyed('a', key='mine')").errors


def test_an_async_tool_is_called_or_awaited(session):
    assert run_ok(session, "fetch(2)[0]").output == "4\n"
    code = "import asyncio; [each[0] for each in await asyncio.gather(fetch(1), fetch(2))]"
    assert run_ok(session, code).output == "[2, 4]\n"


def test_an_async_callers_tools_run_in_its_context_and_on_its_loop(executor):
    async def handler():
        user.set("ada")
        result = await executor.aexecute("print(*fetch(1)[1:])", "python", CodeExecutorContext())
        assert result["output"] == f"ada {id(asyncio.get_running_loop())}\n"

    asyncio.run(handler())


def test_threads_call_at_the_same_time(session):
    code = "from concurrent.futures import ThreadPoolExecutor as Pool; sorted(Pool(4).map(lambda _: meet(), range(4)))"
    assert run_ok(session, code).output == "[0, 1, 2, 3]\n"


@pytest.mark.parametrize(
    ("call", "ending"),
    [
        ("fail('key')", "KeyError: 'k'"),
        ("fail('own')", "QuotaError: over quota"),
        ("fail('exit')", "RuntimeError: the tool raised SystemExit: 3"),
        ("fail('stop')", "RuntimeError: the tool raised StopIteration:"),
        ("lookup()", "TypeError: lookup() missing a required argument: 'city'"),
        ("echo(object())", "TypeError: echo() takes only data"),
        ("leak()", "TypeError: leak() returned something that is not data"),
        ("echo.__globals__['call']('system', ('id',), {})", "NameError: the host has no tool named 'system'"),
    ],
)
def test_a_failure_is_raised_in_the_cell(session, call, ending):
    result = session.run(call)
    assert result.errors.splitlines()[-1].startswith(ending) and "test_tools" not in result.errors


def test_a_hosts_exception_is_caught_by_its_builtin_base(session):
    assert run_ok(session, "try: fail('own')\nexcept ValueError as error: print(error)").output == "over quota\n"


def test_the_timeout_holds_and_tools_outlast_a_rollback_and_a_reset(session):
    assert session.run("keep = 1; hang()", timeout=0.3).status == "timeout"
    assert session.run("import os; os._exit(1)").state == "rolled_back"
    assert run_ok(session, "echo(keep)").output == "1\n"
    run_ok(session, "%reset -f")
    assert run_ok(session, "echo(2)").output == "2\n"


@pytest.mark.parametrize("tools", [{"not a name": print}, {"class": print}, {"f": 3}, [print]])
def test_bad_tools_are_refused(tools):
    with pytest.raises(OptionError, match="tools"):
        UnsafeLocalCodeExecutor(tools=tools)


def test_a_stock_kernel_refuses_tools():
    with pytest.raises(UnsupportedError, match="tools"):
        UnsafeLocalCodeExecutor(tools={"f": print}, kernel="python3")
