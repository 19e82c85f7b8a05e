"""The adapters that run a framework's own tools or code blocks, through its real clients."""

import os

import pytest

from providers import frameworks
from providers.frameworks import CHART, CLAUDE, FLOOD, GPT, PATHS

pytestmark = [pytest.mark.slow, pytest.mark.isolated]

NOISE = """
import os
from PIL import Image
Image.frombytes("RGB", (1500, 1500), os.urandom(3 * 1500**2)).save("noise.jpg")
"""
DAMAGED = """
import io
from IPython.display import Image as Shown, display
whole = io.BytesIO()
Image.frombytes("L", (99, 99), os.urandom(99**2)).save(whole, "PNG")
display(Shown(whole.getvalue()[:2000]))
"""


def test_smolagents(provider, sandboxed):
    """Its only client for either vendor is for Chat Completions."""
    import smolagents

    from kernelexec.adapters.smolagents import PythonExecutor

    flood = f"import sys\n{FLOOD}\nprint('warning\\n' * 99_999, file=sys.stderr)\nprint('\\ud800 end')"
    steps = [CHART.format(3), CHART.format(6) + "1 / 0", NOISE, DAMAGED, flood, "final_answer('Done.')"]
    provider.script = [f"<code>\n{step}\n</code>" for step in steps]
    executor = PythonExecutor(sandboxed)
    options = {"executor": executor, "step_callbacks": [executor.attach_images], "verbosity_level": -1}
    with smolagents.CodeAgent([], smolagents.OpenAIModel(GPT), **options) as agent:
        assert agent.run("Go.") == "Done."
    _, drawn, failed, photo, damaged, flooded = provider.prompts
    assert [len(prompt.images) for prompt in (drawn, failed, photo, damaged)] == [1, 2, 3, 3]
    assert "ZeroDivisionError" in failed.texts[-1] and "is damaged" in damaged.texts[-1]
    assert "299999" in flooded.texts[-1] and len(flooded.texts[-1]) < 30_000


@pytest.mark.parametrize("api", PATHS)
def test_adks_code_blocks(provider, sandboxed, api):
    from kernelexec.adapters.adk import CodeExecutor

    provider.script = [f"```python\n{code}\n```" for code in (CHART.format(3), CHART.format(6) + "1 / 0", FLOOD)]
    assert frameworks.adk(api, sandboxed, code_executor=CodeExecutor(sandboxed)) == "Done."
    drawn, failed, flood = (prompt.texts[-1] for prompt in provider.prompts[1:])
    assert "chart_" in drawn and "ZeroDivisionError" in failed and "299999" in flood and len(flood) < 30_000


@pytest.mark.parametrize("api", PATHS)
def test_deepagents_own_tools(provider, sandboxed, api):
    draw = CHART.format(3).replace("show()", 'savefig("chart.png")') + "1 / 0"
    provider.script = [
        [("execute", {"command": f"python -c '{draw}'"})],
        [("read_file", {"file_path": "/workspace/chart.png"})],
        [("execute", {"command": "seq 300000"})],
    ]
    assert frameworks.deepagents(api, sandboxed) == "Done."
    failed, _, flood = provider.prompts[-1].results
    assert "ZeroDivisionError" in failed and len(flood) < 30_000
    assert len(provider.prompts[-1].images) == (api != "chat")  # There deepagents sends a note in its place.


@pytest.mark.parametrize("api", PATHS)
def test_inspect(provider, api, tmp_path, monkeypatch):
    """Its own tools return no images."""
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.model import get_model
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import python

    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    provider.script = [[("python", {"code": CHART.format(3) + "1 / 0"}), ("python", {"code": FLOOD})]]
    if api == "anthropic":
        model = get_model(f"anthropic/{CLAUDE}", memoize=False)
    else:
        model = get_model(f"openai/{GPT}", responses_api=api == "responses", memoize=False)
    task = Task([Sample("Go.")], solver=[use_tools(python()), generate()], sandbox="kernelexec")
    (log,) = eval(task, model, log_dir=os.fspath(tmp_path), display="none", max_retries=0)
    assert log.status == "success" and provider.paths == {PATHS[api]}, log.error
    failed, flood = provider.prompts[-1].results
    assert "ZeroDivisionError" in failed and "299999" in flood and len(flood) < 30_000
