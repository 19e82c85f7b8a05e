"""DSPy's own `RLM` and `Flex`, with models that follow a script."""

import asyncio
import copy
import dataclasses
import enum
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import dspy
import pandas as pd
import pydantic
import pytest
from dspy.primitives.code_interpreter import CodeExecutionError, CodeInterpreterError, FinalOutput
from dspy.utils import DummyLM
from dspy.utils.callback import BaseCallback

from kernelexec import BuiltInCodeExecutor
from kernelexec.adapters.dspy import interpreter_factory

pytestmark = pytest.mark.slow


@pytest.fixture
def factory(sandboxed):
    yield interpreter_factory(sandboxed)
    assert not sandboxed.manager.sessions()


@pytest.fixture
def interpreter(factory):
    interpreter = factory()
    yield interpreter
    interpreter.shutdown()


def writing(*steps):
    return DummyLM([{"plan": "Next.", "code": code} for code in steps])


def run(rlm, *steps, **inputs):
    with dspy.context(lm=writing(*steps)):
        result = rlm(**inputs)
    return result, [each["output"] for each in result.trajectory]


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_a_run_keeps_state_queries_a_model_and_submits_typed_outputs(isolation):
    with BuiltInCodeExecutor(isolation=isolation, preload=[]) as executor:
        rlm = dspy.RLM(
            "text -> count: int, words: list[str]",
            sub_lm=DummyLM([{"answer": "blue"}] * 3),
            interpreter_factory=interpreter_factory(executor),
        )
        result, seen = run(
            rlm,
            "words = text.split()\nprint(len(text))\nwords[0]",
            "print(llm_query('Colour?'), len(llm_query_batched(['a', 'b'])))",
            "import numpy\nSUBMIT(numpy.int64(len(words)), words=words[:2])\nraise SystemExit",
            text="it's \\n " * 200_000,
        )
        assert seen[0] == '1600000\n"it\'s"' and "blue" in seen[1] and seen[1].endswith("2")
        assert (result.count, result.words) == (400_000, ["it's", "\\n"])
        assert not executor.manager.sessions()


def test_the_model_hears_of_each_mistake_and_goes_on(factory):
    steps = {
        "kept = 7; print('before'); 1 / 0": ["[Error]", "before", "ZeroDivisionError"],
        "x = (": ["[Error]", "SyntaxError"],
        "llm_query('')": ["[Error]", "prompt cannot be empty"],
        "SUBMIT()": ["[Error]", "'answer'"],
        "SUBMIT(object())": ["[Error]", "only data"],
        "SUBMIT('many')": ["[Type Error]"],
        "import os; os._exit(1)": ["[Error]"],
        "pass": ["no output"],
        "SUBMIT(answer=kept)": ["FINAL"],
    }
    result, seen = run(dspy.RLM("question -> answer: int", interpreter_factory=factory), *steps, question="?")
    for output, expected in zip(seen, steps.values(), strict=True):
        assert all(each in output for each in expected), output
    assert result.answer == 7


class Size(enum.Enum):
    BIG = "big"


class Order(pydantic.BaseModel):
    size: Size


@dataclasses.dataclass
class Customer:
    orders: list[Order]


def test_inputs_and_tools_give_data_in_an_async_run(factory):
    async def customer(name: str) -> Customer:
        return Customer([Order(size=Size.BIG)] * len(name))

    def prices():
        return pd.DataFrame({"price": [2, 3]})

    class Task(dspy.Signature):
        order: Order = dspy.InputField()
        orders: list[Order] = dspy.OutputField()
        total: int = dspy.OutputField()

    rlm = copy.deepcopy(dspy.RLM(Task, tools=[customer, prices], interpreter_factory=factory))
    with dspy.context(lm=writing("SUBMIT([order, *customer('Al')['orders']], prices().price.sum())")):
        result = asyncio.run(rlm.acall(order=Order(size=Size.BIG)))
    assert (result.orders, result.total) == ([Order(size=Size.BIG)] * 3, 5)


def test_runs_at_the_same_time_share_nothing(factory):
    barrier = Barrier(2, timeout=120)

    def meet():
        barrier.wait()

    rlm = dspy.RLM("name -> seen: list[str]", tools=[meet], interpreter_factory=factory)
    steps = ["import os; mine = name; open(name, 'w').close(); meet()", "SUBMIT([mine, *os.listdir()])"]
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda name: run(rlm, *steps, name=name)[0].seen, "ab")) == [["a", "a"], ["b", "b"]]


def test_sub_agents_use_the_hosts_model_and_sessions_of_their_own(factory):
    inner = [{"answer": "Paris"}, {"plan": "Look.", "code": "SUBMIT(f'{question} {\"city\" in globals()}')"}]
    rlm = dspy.RLM("picture: dspy.Image -> answer", sub_lm=DummyLM(inner), interpreter_factory=factory)
    result, _ = run(
        rlm,
        "city = dspy.Predict('question -> answer')(question='Capital?').answer",
        "SUBMIT(type(picture).__name__ + ' ' + dspy.RLM('question -> answer')(question=city).answer)",
        picture=dspy.Image("data:image/png;base64,AAAA"),
    )
    assert result.answer == "Image Paris False"


def test_flex_gets_a_long_answer_whole(factory):
    with dspy.context(lm=DummyLM([{"answer": "x" * 200_000}]), interpreter_factory=factory):
        assert dspy.Flex("question -> answer")(question="?").answer == "x" * 200_000


def test_sub_agents_are_not_offered_where_dspy_is_missing():
    with BuiltInCodeExecutor(preload=[]) as executor:
        interpreter = interpreter_factory(executor)()
        interpreter.execute("import sys; sys.modules['dspy'] = None")
        rlm, model = dspy.RLM("question -> answer"), writing("SUBMIT(question)")
        with dspy.context(lm=model):
            assert rlm(question="?", interpreter_factory=lambda: interpreter).answer == "?"
    assert "Sub-agents" not in str(model.history[0]["messages"])


def test_a_run_cannot_open_sessions_without_end(factory, interpreter):
    opened = []
    interpreter.tools["another"] = lambda: opened.append(factory())
    with pytest.raises(CodeExecutionError, match="16 interpreters"):
        interpreter.execute("for _ in range(20): another()")
    assert len(opened) == 15
    opened.pop().shutdown()
    interpreter.execute("another()")


def test_the_protocol(interpreter):
    calls, events = [], []

    class Watch(BaseCallback):
        def on_interpreter_tool_call_start(self, call_id, instance, inputs):
            events.append(inputs["tool_name"])

    interpreter.tools["act"] = lambda: calls.append(1)
    assert interpreter.execute("print(x)", {"x": 1}) == "1" and interpreter.execute("[x, 2]") == [1, 2]
    with dspy.context(callbacks=[Watch()]):
        assert interpreter.execute("act()") is None and events == ["act"]
    caught = "for each in (lambda: SUBMIT(1), lambda: SUBMIT(2), act):\n  try: each()\n  except Exception: pass"
    assert interpreter.execute(caught) == FinalOutput({"output": 1}) and calls == [1]
    with pytest.raises(SyntaxError):
        interpreter.execute("if x:\npass")
    interpreter.shutdown()
    with pytest.raises(CodeInterpreterError, match="shut down"):
        interpreter.execute("x")


def test_lost_variables_end_the_run():
    with BuiltInCodeExecutor(preload=[], undo_depth=0) as executor:
        rlm = dspy.RLM("question -> answer", interpreter_factory=interpreter_factory(executor))
        with pytest.raises(CodeInterpreterError, match="lost") as caught:
            run(rlm, "import os; os._exit(1)", question="?")
        assert not isinstance(caught.value, CodeExecutionError) and not executor.manager.sessions()
