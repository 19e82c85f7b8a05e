"""A session for each run of DSPy's `RLM` or `Flex`, as its code interpreter."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import inspect
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.executors import executor_from_env
from kernelexec.errors import KernelExecError, LimitError, VariableError
from kernelexec.extras import requiring
from kernelexec.models import ExecutionResult
from kernelexec.models.outcome import remarks

with requiring("dspy", "dspy"):
    from dspy.primitives.code_interpreter import CodeExecutionError, CodeInterpreterError, FinalOutput
    from dspy.utils.callback import with_callbacks

__all__ = ["interpreter_factory"]

_STEP_SECONDS = 600  # A step's time includes that of the models which it queries.
_MOST_IN_A_RUN = 16
_SYNTAX_ERRORS = ("SyntaxError", "IndentationError", "TabError")
_FIND_DSPY = "if not __import__('importlib.util').util.find_spec('dspy'): raise ImportError('the sandbox has no dspy')"

_places_in_run = contextvars.ContextVar[threading.Semaphore | None]("places_in_run", default=None)
"""Sandboxed code can ask DSPy for more interpreters, and those count against the run that it is part of."""


def interpreter_factory(executor: BaseCodeExecutor | None = None) -> Callable[[], Any]:
    """Returns an `interpreter_factory` for DSPy. Each run gets a new session, which is deleted when the run ends.

    Without an executor it uses `executor_from_env(timeout=600)`.
    """
    chosen = executor or executor_from_env(timeout=_STEP_SECONDS)

    def create() -> _Interpreter:  # A function stays itself when an optimizer copies the module that holds it.
        return _Interpreter(chosen)

    create.execution_instructions = (  # type: ignore[attr-defined]
        "Code runs in CPython, in a Jupyter kernel that keeps its variables and files between steps. It can import the "
        "installed packages. Tools and SUBMIT take plain data. You see text only, and no charts."
    )
    return create


class Submitted(Exception):
    """Ends the cell that has called `SUBMIT`."""


class _Interpreter:
    """DSPy's `CodeInterpreter`. The code runs in a session, and the tools in this process."""

    def __init__(self, executor: BaseCodeExecutor) -> None:
        self.tools: dict[str, Callable[..., Any]] = {}
        self.output_fields: list[dict[str, str]] | None = None
        self._session = executor.session(uuid.uuid4().hex)
        self._has_ended = False
        self._places = _places_in_run.get() or threading.Semaphore(_MOST_IN_A_RUN)
        if not self._places.acquire(blocking=False):
            raise CodeInterpreterError(f"The run has {_MOST_IN_A_RUN} interpreters, the limit. Use fewer sub-agents.")

    @with_callbacks  # type: ignore[untyped-decorator]
    def start(self) -> None:
        with self._engine():
            self._session.variables()

    def provide_dspy(self) -> None:
        """Raises if cells cannot import DSPy, so that `RLM` does not offer the model sub-agents."""
        self._run(_FIND_DSPY, {})

    @with_callbacks  # type: ignore[untyped-decorator]
    def execute(self, code: str, variables: dict[str, Any] | None = None) -> Any:
        result = self._run(code, variables or {})
        if not isinstance(result, ExecutionResult):
            return result
        # `RLM`, which sets the fields, shows this to its model. Other callers compute with the last expression's value.
        if self.output_fields is None and any(each.is_result for each in result.displays):
            with self._engine(), contextlib.suppress(VariableError):
                return self._session.get_variable(f"_{result.execution_count}")
        parts = [result.output, result.stderr, result.background_output, *remarks(result)]
        return "\n".join(each.rstrip("\n") for each in parts if each) or None

    @with_callbacks  # type: ignore[untyped-decorator]
    def invoke_tool(self, tool_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.tools[tool_name](*args, **kwargs)
        return _awaited_as_data(result) if inspect.isawaitable(result) else _as_data(result)

    @with_callbacks  # type: ignore[untyped-decorator]
    def shutdown(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._places.release()
            if (owner := self._session._handle.owner).is_open:
                owner.delete(self._session.session_id).result()

    def _run(self, code: str, variables: dict[str, Any]) -> Any:
        """Returns a `FinalOutput` or the result of a cell that has succeeded, and raises DSPy's error for any other."""
        submitted: list[dict[str, Any]] = []
        with self._engine():
            for name, value in variables.items():
                self._session.set_variable(name, _as_data(value))
            context = contextvars.copy_context()
            context.run(_places_in_run.set, self._places)
            try:
                result = context.run(self._session._run_with_tools, code, self._host_tools(submitted))
            except LimitError as error:
                raise CodeExecutionError(str(error)) from None
        if submitted:
            return FinalOutput(submitted[0])
        if result.state == "lost":
            self.shutdown()  # DSPy has set the session up, and would not know to do that again.
            raise CodeInterpreterError(f"The session's variables are lost.\n{result.to_text()}")
        if result.status != "ok":
            is_syntax = result.error and result.error.name in _SYNTAX_ERRORS
            raise (SyntaxError if is_syntax else CodeExecutionError)(result.to_text())
        return result

    def _host_tools(self, submitted: list[dict[str, Any]]) -> dict[str, Callable[..., Any]]:
        """Returns one cell's tools, whose `SUBMIT` adds its arguments to `submitted`."""
        names = ["output"] if self.output_fields is None else [each["name"] for each in self.output_fields]
        fields = inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])

        def submit(*args: Any, **kwargs: Any) -> None:
            """Ends the run with these outputs."""
            submitted.append(dict(fields.bind(*args, **kwargs).arguments))
            raise Submitted

        def host_tool(name: str) -> Callable[..., Any]:
            @functools.wraps(self.tools[name])
            def call(*args: Any, **kwargs: Any) -> Any:
                if submitted:  # The code has caught the exception, and must not go on to act or to spend.
                    raise Submitted
                return self.invoke_tool(name, args, kwargs)

            return call

        submit.__signature__ = fields  # type: ignore[attr-defined]
        return {name: host_tool(name) for name in self.tools} | {"SUBMIT": submit}

    @contextlib.contextmanager
    def _engine(self) -> Iterator[None]:
        """Goes around calls to the session, whose failures no code of the model's could repair."""
        if self._has_ended:
            raise CodeInterpreterError("This interpreter has been shut down. Make a new one for a new session.")
        try:
            yield
        except KernelExecError as error:
            raise CodeInterpreterError(str(error)) from error


def _as_data(value: Any) -> Any:
    """Turns the caller's own classes into JSON, as DSPy's interpreter does. Arrays and DataFrames stay as they are."""
    if isinstance(value, dict):
        return {key: _as_data(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return _as_data(value._asdict()) if hasattr(value, "_asdict") else [_as_data(each) for each in value]
    if isinstance(value, BaseModel | enum.Enum) or dataclasses.is_dataclass(value):
        return to_jsonable_python(value, by_alias=False)
    return value


async def _awaited_as_data(pending: Any) -> Any:
    return _as_data(await pending)
