import pytest

from kernelexec import BuiltInCodeExecutor
from providers.apis import Provider


@pytest.fixture(scope="session")
def sandboxed():
    with BuiltInCodeExecutor(timeout=120) as executor:
        yield executor


@pytest.fixture
def provider(monkeypatch):
    """The server to which Anthropic's and OpenAI's clients go in this test."""
    with Provider() as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
        monkeypatch.setenv("OPENAI_API_KEY", "made-up")
        yield server
