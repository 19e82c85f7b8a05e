"""A session as the Python executor of smolagents' `CodeAgent`."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from kernelexec.adapters.conversations import AdapterSessions, Conversations, Run
from kernelexec.api.base import BaseCodeExecutor, ManagedExecutor
from kernelexec.api.blocking.sessions import Session
from kernelexec.api.executors import executor_from_env
from kernelexec.extras import requiring
from kernelexec.models import ExecutionResult
from kernelexec.models.outcome import remarks
from kernelexec.models.presenting import pictures
from kernelexec.models.presenting.providers import MAX_IMAGES, MAX_TOTAL_BYTES, attach
from kernelexec.models.presenting.text import MAX_CHARS, Section, fit

with requiring("smolagents", "smolagents"):
    from smolagents import MultiStepAgent, local_python_executor

__all__ = ["PythonExecutor"]


class FinalAnswerGiven(Exception):
    """Ends the cell that has called `final_answer`."""


@dataclass
class _Work:
    """What one agent is working with."""

    session: Session
    tools: dict[str, Callable[..., Any]] = field(default_factory=dict)
    result: ExecutionResult | None = None
    sent: dict[str, object] = field(default_factory=dict)
    """These are the values of the agent's state that the session has been given."""
    owners: dict[str, str] = field(default_factory=dict)
    """This has the session that was given each of `additional_args`. The agent keeps them through a reset."""
    session_ids: set[str] = field(default_factory=set)
    """These are the sessions that its runs have had since the last `cleanup`."""


class PythonExecutor(local_python_executor.PythonExecutor):  # type: ignore[misc]
    """An `executor` for `CodeAgent`. The model's code runs in a session, and the agent's tools in this process.

    Without an executor it uses `executor_from_env()`. Without a `session_id`, a run that resets the agent's memory
    starts a new session, and one with `reset=False` continues its session.
    """

    def __init__(self, executor: BaseCodeExecutor | None = None, *, session_id: str | None = None) -> None:
        self._executor = executor = executor or executor_from_env()
        self._sessions = AdapterSessions(executor, session_id)
        self._conversations = None if session_id else Conversations.on(executor)
        self._latest = _Work(self._sessions.first)
        self._by_agent: weakref.WeakKeyDictionary[object, _Work] = weakref.WeakKeyDictionary()

    @property
    def session(self) -> Session:
        """Returns the session of the latest run, or before any run the one that the first will use."""
        return self._work().session

    @property
    def result(self) -> ExecutionResult | None:
        """Returns the whole result of the latest step's code."""
        return self._work().result

    def send_tools(self, tools: dict[str, Any]) -> None:
        """Takes the agent's tools and managed agents, which later cells can call by name."""
        self._work().tools = dict(tools)

    def send_variables(self, variables: dict[str, Any]) -> None:
        """Copies the agent's `additional_args` into the session. The agent begins each run with this."""
        if (call := _agents_call()) and call["self"].state is variables:
            variables = self._begin_run(call["self"], variables, call.get("additional_args") or {})
        work = self._work()
        for name, value in variables.items():
            work.session.set_variable(name, value)
            work.sent[name] = value

    def _begin_run(self, agent: Any, state: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        """Chooses the run's session, and returns the part of the agent's state that is news to it."""
        # The tasks of a conversation carry one Run, which is gone when a reset drops them.
        *earlier, task = agent.memory.steps
        run = next((each._kernelexec_run for each in reversed(earlier) if hasattr(each, "_kernelexec_run")), Run())
        task._kernelexec_run = run
        session = self._sessions.of(self._conversations.join(run)[0]) if self._conversations else self._sessions.first
        work = self._latest = self._by_agent.setdefault(agent, _Work(session))
        if work.session.session_id != session.session_id:
            work.session, work.sent, work.result = session, {}, None
        work.session_ids.add(session.session_id)
        work.owners |= dict.fromkeys(arguments, session.session_id)
        return {
            name: value
            for name, value in state.items()
            if work.owners.get(name, session.session_id) == session.session_id
            and (name in arguments or name not in work.sent or work.sent[name] is not value)
        }

    def _work(self) -> _Work:
        call = _agents_call()
        return self._by_agent.get(call["self"], self._latest) if call else self._latest

    def __call__(self, code_action: str) -> Any:
        """Runs one step's code. A failure raises `InterpreterError`, whose text the agent shows to the model."""
        work, answers = self._work(), list[object]()

        def as_host_tool(name: str) -> Callable[..., object]:
            def call(*args: object, **kwargs: object) -> object:
                # Code that catches the exception must not go on to use tools, or to change its answer.
                value = None if answers else work.tools[name](*args, **kwargs)
                if name == "final_answer":
                    answers.append(value)
                if answers:
                    raise FinalAnswerGiven
                return value

            call.__doc__ = getattr(work.tools[name], "description", None)
            return call

        tools = {name: as_host_tool(name) for name in work.tools}
        work.result = None
        result = work.result = work.session._run_with_tools(code_action, tools)
        if not answers and result.status != "ok":
            raise local_python_executor.InterpreterError(result.to_text())
        notes = "\n".join(remarks(result))
        texts = [result.stdout, result.stderr, result.background_output, notes]
        logs = fit([Section(text.removesuffix("\n"), rank=0) for text in texts], MAX_CHARS)
        logs += "\n" if logs else ""
        value = next((each.data.get("text/plain") for each in result.displays if each.is_result), None)
        return local_python_executor.CodeOutput(answers[0] if answers else value, logs, is_final_answer=bool(answers))

    def attach_images(self, step: Any) -> None:
        """Shows a step's charts to the model. Give this to the agent as one of its `step_callbacks`."""
        work = self._work()
        result, work.result = work.result, None
        if not (result and result.images):
            return
        images, notes = attach(result.images, MAX_IMAGES)
        room = min(pictures.MAX_BYTES, MAX_TOTAL_BYTES // max(len(images), 1))
        step.observations_images = [pictures.within_png_size(image.to_bytes(), room) for image in images.values()]
        if notes:
            step.observations = "\n".join(filter(None, [step.observations, *notes]))

    def cleanup(self) -> None:
        """Deletes the sessions of the agent that calls this, as one does after `with`, or else those of all agents.

        A session that was named by `session_id` stays.
        """
        manager, call = cast(ManagedExecutor, self._executor).manager, _agents_call()
        if not (self._conversations and manager._handle.is_open):
            return
        for agent, work in [*self._by_agent.items()]:
            if call is None or call["self"] is agent:
                work.sent, work.result = {}, None
                while work.session_ids:
                    manager.delete(work.session_ids.pop())


def _agents_call() -> dict[str, Any] | None:
    """Returns the variables of the agent's method that is calling, since it tells an executor nothing of itself."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_of_agents = frame.f_globals.get("__name__") == MultiStepAgent.__module__
        if is_of_agents and isinstance(frame.f_locals.get("self"), MultiStepAgent):
            return dict(frame.f_locals)
    return None
