"""Each framework's code tool, through that framework's real clients for Anthropic's and OpenAI's APIs."""

import pytest

from providers import frameworks
from providers.frameworks import CHART, FLOOD, PATHS

pytestmark = [pytest.mark.slow, pytest.mark.isolated]

WEATHER = ("weather", {})
CLIENTS = {
    "langchain": ["anthropic", "chat", "responses"],
    "langgraph": ["anthropic", "chat"],
    "deepagents": ["anthropic", "chat", "responses"],
    "ag2": ["anthropic", "chat", "responses"],
    "pydantic_ai": ["anthropic", "chat", "responses"],
    "openai_agents": ["chat", "responses"],
    "adk": ["anthropic", "chat", "responses"],
}


def cell(code):
    return "execute_code", {"code": code}


@pytest.fixture
def converse(provider, sandboxed):
    def converse(framework, api, *turns):
        """Returns the model's last prompt."""
        provider.script = list(turns)
        assert getattr(frameworks, framework)(api, sandboxed) == "Done."
        assert provider.paths == {PATHS[api]} and len(provider.prompts) == len(turns) + 1
        return provider.prompts[-1]

    return converse


@pytest.mark.parametrize(("framework", "api"), [(name, api) for name, apis in CLIENTS.items() for api in apis])
def test_a_chart_a_failed_cell_with_a_chart_and_a_flood(converse, framework, api):
    charts = [WEATHER, cell(CHART.format(3)), cell(CHART.format(6) + "1 / 0"), cell("'no chart'")]
    prompt = converse(framework, api, charts, [cell(CHART.format(9))], [cell(FLOOD)])
    _, drawn, failed, _, _, flood = prompt.results
    assert "Image 1" in drawn and "Image 1" in failed and "ZeroDivisionError" in failed
    assert "299999" in flood and len(flood) < 30_000
    # That SDK has no way to send a tool's images to Chat Completions.
    is_shown = (framework, api) != ("openai_agents", "chat")
    widths = [image.width for image in prompt.images]
    assert widths == sorted(set(widths)) and len(widths) == (3 if is_shown else 0)
    assert ("not attached" in drawn, "not attached" in failed) == (not is_shown, not is_shown)


@pytest.mark.parametrize("framework", ["langchain", "ag2", "adk"])
def test_images_never_come_between_the_answers_to_one_message(converse, framework):
    prompt = converse(framework, "chat", [cell(CHART.format(3)), WEATHER])
    # LangChain's tool cannot add a message after that of a later call to another tool.
    expected = (0, True) if framework == "langchain" else (1, False)
    assert (len(prompt.images), "not attached" in prompt.results[0]) == expected


def test_adk_runs_the_calls_of_one_message_in_order(converse):
    calls = [cell("order = []"), *(cell(f"order.append({n})") for n in range(20)), cell("print(order)")]
    assert str(list(range(20))) in converse("adk", "chat", calls).results[-1]


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai"])
def test_a_failure_without_a_chart_is_flagged(converse, framework):
    assert converse(framework, "anthropic", [cell("1 / 0")]).failures == 1


def test_ag2_tells_a_model_that_takes_no_images(converse, monkeypatch):
    from ag2.config import OpenAIConfig, input_acceptance

    monkeypatch.setitem(input_acceptance._MEDIA, OpenAIConfig, set())  # As it has for Z.AI, whose client we lack.
    prompt = converse("ag2", "chat", [cell(CHART.format(3))])
    assert not prompt.images and "not attached" in prompt.results[0]
