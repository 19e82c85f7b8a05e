"""A real `CodeAgent`, with a model that follows a script."""

import gc

import pandas as pd
import pytest

from support import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def solve(sandboxed):
    import smolagents

    from kernelexec.adapters.smolagents import PythonExecutor

    def solve(steps, tools=(), **arguments):
        script = iter(steps)

        class Scripted(smolagents.Model):
            def generate(self, messages, **_):
                return smolagents.ChatMessage("assistant", f"Thought: Go on.\n<code>\n{next(script)}\n</code>")

        executor = PythonExecutor(sandboxed)
        agent = smolagents.CodeAgent(
            list(tools), Scripted(), executor=executor, step_callbacks=[executor.attach_images], verbosity_level=-1
        )
        with executor.session:
            return agent.run("Do it.", additional_args=arguments), agent.memory.steps[1:]

    return solve


@pytest.mark.filterwarnings("ignore:Function .rate. has decorators")
def test_variables_tools_charts_and_the_final_answer(solve):
    import smolagents

    asked = []

    @smolagents.tool
    def rate(currency: str) -> float:
        """Returns an exchange rate.

        Args:
            currency: Its code.
        """
        asked.append(currency)
        return 2.0

    steps = [
        "total = sales.total.sum() * rate(currency='NOK')\nprint('summed')\nfloat(total)",
        "sales.plot.bar();",
        "print('before'); 1 / 0",
        "import os; os._exit(1)",
        "final_answer({'total': float(total), 'rows': sales})\nrate('too late')",
    ]
    sales = pd.DataFrame({"total": [3, 9]})
    answer, (summed, drawn, failed, crashed, _) = solve(steps, [rate], sales=sales)
    assert answer["total"] == 24 and answer["rows"].equals(sales) and asked == ["NOK"]
    assert summed.observations == "Execution logs:\nsummed\nLast output from code snippet:\n24.0"
    assert drawn.observations_images[0].width > 100 and not failed.observations_images
    assert "before" in str(failed.error) and "ZeroDivisionError" in str(failed.error)
    assert "rolled back" in str(crashed.error)


def test_the_first_answer_stands_even_if_the_code_catches_everything(solve):
    assert solve(["for n in (1, 2):\n    try: final_answer(n)\n    except: pass"])[0] == 1


def test_an_answer_that_is_not_data_is_explained_to_the_model(solve):
    answer, (refused, _) = solve(["final_answer(print)", "final_answer(answer='ok')"])
    assert answer == "ok" and "takes only data" in str(refused.error)


@pytest.fixture
def make_agent():
    """Makes an agent whose model answers with the value of the expression that is its task."""
    import smolagents

    class Echo(smolagents.Model):
        def generate(self, messages, **_):
            code = messages[-1].content[-1]["text"].rpartition("New task:\n")[2].splitlines()[0]
            return smolagents.ChatMessage("assistant", f"<code>\nfinal_answer({code})\n</code>")

    return lambda executor: smolagents.CodeAgent([], Echo(), executor=executor, max_steps=1, verbosity_level=-1)


SEEN = "[globals().get(name) for name in ('mine', 'rows')] + __import__('os').listdir()"


def test_a_reset_leaves_nothing_of_the_last_conversation(sandboxed, make_agent):
    from kernelexec.adapters.smolagents import PythonExecutor

    executor = PythonExecutor(sandboxed)
    executor.session.write_file("a.csv", "")
    agent = make_agent(executor)
    agent.run("(mine := 1, rows.append(2))", additional_args={"rows": [1]})
    assert agent.run(SEEN, reset=False) == [1, [1, 2], "a.csv"]
    assert agent.run(SEEN) == agent.run(SEEN, reset=False) == [None, None]
    agent.run("(mine := 2)")
    ended = executor.session.session_id
    assert executor.session.get_variable("mine") == 2
    assert agent.run(SEEN, additional_args={"rows": [7]}) == [None, [7]]
    gc.collect()
    agent.run("0")
    wait_until(lambda: ended not in {each.session_id for each in sandboxed.manager.sessions()})


def test_agents_share_a_session_only_by_its_id(sandboxed, make_agent):
    from kernelexec.adapters.smolagents import PythonExecutor

    executor = PythonExecutor(sandboxed)
    one, other = make_agent(executor), make_agent(executor)
    one.run("(mine := 1)")
    assert (other.run(SEEN, reset=False), one.run(SEEN, reset=False)) == ([None, None], [1, None])
    named = make_agent(PythonExecutor(sandboxed, session_id="named"))
    named.run("(mine := 3)")
    assert named.run("mine") == 3


def test_a_rotated_photo_is_attached_upright(solve):
    photo = "from PIL import Image; exif = Image.Exif(); exif[0x0112] = 6\n"
    photo += "Image.new('RGB', (80, 40)).save('a.jpg', exif=exif)"
    _, (saved, _) = solve([photo, "final_answer(0)"])
    assert [image.size for image in saved.observations_images] == [(40, 80)]


def test_an_agent_that_ends_deletes_its_own_sessions(sandboxed, make_agent):
    from kernelexec.adapters.smolagents import PythonExecutor

    executor, used = PythonExecutor(sandboxed), set()
    with make_agent(executor) as agent, make_agent(PythonExecutor(sandboxed, session_id="lasting")) as named:
        for _ in range(2):
            agent.run("(mine := 1)")
            used.add(executor.session.session_id)
        named.run("(mine := 2)")
        other = make_agent(executor)
        other.run("(mine := 3)")
    assert len(used) == 2 and not used & {each.session_id for each in sandboxed.manager.sessions()}
    assert (named.run("mine"), other.run("mine", reset=False), agent.run(SEEN, reset=False)) == (2, 3, [None, None])
    executor.cleanup()
    assert other.run(SEEN, reset=False) == [None, None]
