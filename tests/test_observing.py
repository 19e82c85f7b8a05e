"""Spans, the log, and the audit of what only the kernels' own process sees."""

import json
import logging
import subprocess
import sys

import pytest

from kernelexec import BuiltInCodeExecutor
from support import run_ok

# A tracer provider can be set only once in a process.
TRACED = """
import json, os
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from kernelexec import BuiltInCodeExecutor

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("app")

def lookup(key):
    tracer.start_span("query").end()

with BuiltInCodeExecutor(tools={"lookup": lookup}, preload=[]) as executor, tracer.start_as_current_span("turn"):
    session = executor.session("chat")
    session.run("print('private'); lookup('private'); 1 / 0")
    session.command("echo private")
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "true"
    session.submit("6 * 7").wait()
    session.run("print('partial'); 1 / 0")
    session.command("echo partial; sleep 100", timeout=0.1)
spans = exporter.get_finished_spans()
names = {span.context.span_id: span.name for span in spans}
print(json.dumps([(span.name, span.parent and names[span.parent.span_id], dict(span.attributes)) for span in spans]))
"""


@pytest.mark.slow
def test_spans_nest_under_the_callers_and_hold_no_content_unless_asked():
    spans = json.loads(subprocess.check_output([sys.executable, "-c", TRACED]))
    assert [(name, parent) for name, parent, _ in spans] == [
        ("query", "execute_tool lookup"),
        ("execute_tool lookup", "execute_tool execute_code"),
        ("execute_tool execute_code", "turn"),
        ("execute_tool run_command", "turn"),
        ("execute_tool execute_code", "turn"),
        ("execute_tool execute_code", "turn"),
        ("execute_tool run_command", "turn"),
        ("turn", None),
    ]
    cell, captured = spans[2][2], spans[4][2]
    assert "private" not in json.dumps(spans)
    assert (cell["gen_ai.operation.name"], cell["gen_ai.conversation.id"]) == ("execute_tool", "chat")
    assert (cell["error.type"], cell["kernelexec.status"]) == ("ZeroDivisionError", "error")
    assert "6 * 7" in captured["gen_ai.tool.call.arguments"] and captured["gen_ai.tool.call.result"] == "42\n"
    for _, _, failed in spans[5:7]:
        assert "partial" in failed["gen_ai.tool.call.arguments"] and failed["error.type"]
        assert "gen_ai.tool.call.result" not in failed


def test_a_sessions_life_is_audited_and_logged_even_if_the_listener_fails(caplog):
    async def listen(event):
        changes.append((event.session_id, getattr(event, "change", event.kind)))
        raise OSError("the audit's disk is full")

    changes = []
    caplog.set_level(logging.DEBUG, "kernelexec")
    with BuiltInCodeExecutor(on_audit=listen, max_sessions=1, preload=[]) as executor:
        run_ok(executor.session("a"), "private = 1")
        run_ok(executor.session("b"), "2")
    assert [change for session, change in changes if session == "a"] == ["started", "cell", "evicted", "closed"]
    assert "Session 'a': cell language=python status=ok" in caplog.text and "on_audit failed" in caplog.text
    assert not any("private" in record.getMessage() for record in caplog.records)
