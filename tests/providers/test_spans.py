"""Our spans beside those of the frameworks that trace a tool's call themselves."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from kernelexec import BuiltInCodeExecutor
from providers import frameworks

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


def pydantic_ai_options():
    from pydantic_ai.capabilities import Instrumentation

    return {"capabilities": [Instrumentation()]}


def ag2_options():
    from ag2.middleware.builtin.telemetry import TelemetryMiddleware

    return {"middleware": [TelemetryMiddleware()]}


@pytest.mark.parametrize(
    ("framework", "options"), [("adk", dict), ("pydantic_ai", pydantic_ai_options), ("ag2", ag2_options)]
)
def test_a_call_is_one_tool_span(provider, monkeypatch, framework, options):
    tracers, exporter = TracerProvider(), InMemorySpanExporter()
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", tracers)  # The public way cannot be undone.
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    provider.script = [[("execute_code", {"code": "print(weather())"})]]
    with BuiltInCodeExecutor(tools={"weather": frameworks.weather}, preload=[]) as executor:
        getattr(frameworks, framework)("chat", executor, **options())
    spans = exporter.get_finished_spans()
    host_tool, call = (span for span in spans if span.attributes.get("gen_ai.operation.name") == "execute_tool")
    (cell,) = (span for span in spans if "kernelexec.status" in span.attributes)
    assert (host_tool.name, call.name) == ("execute_tool weather", "execute_tool execute_code")
    assert (host_tool.parent.span_id, cell.parent.span_id) == (cell.context.span_id, call.context.span_id)
    assert all(name.startswith("kernelexec.") for name in cell.attributes)
