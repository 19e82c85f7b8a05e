"""OpenTelemetry spans for cells, commands and host tools, by the GenAI conventions for running a tool."""

import json
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_TRACER = "kernelexec"
_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CAPTURING = ("true", "1", "span_only", "span_and_event")
_LONGEST_OUTPUT = 50_000
_OWN_ATTRIBUTES = ("language", "status", "state", "execution_count", "exit_code")


def is_on() -> bool:
    """Tells whether the program has set up a tracer provider, for which it must have imported OpenTelemetry."""
    if "opentelemetry.trace" not in sys.modules:
        return False
    from opentelemetry import trace

    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def start(tool: str, session_id: str) -> "Span":
    """Starts a span below the current one, and makes it current. Call this in a copy of the caller's context.

    Below a framework's span for a tool's call it is a plain span, so that the call is not counted twice.
    """
    from opentelemetry import context, trace

    parent = trace.get_current_span()
    name, attributes = f"{_TRACER} {tool}", {"kernelexec.session_id": session_id}
    is_ours = getattr(getattr(parent, "instrumentation_scope", None), "name", None) == _TRACER
    if is_ours or not _is_tool_call(parent):
        name = f"execute_tool {tool}"
        attributes |= {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            "gen_ai.tool.type": "function",
            "gen_ai.conversation.id": session_id,
        }
    span = trace.get_tracer(_TRACER).start_span(name, attributes=attributes)
    context.attach(trace.set_span_in_context(span))
    return span


def end(span: "Span", fields: Mapping[str, Any]) -> None:
    """Ends a span with its `output` and its audit event's fields. Content is left out unless it is asked for."""
    from opentelemetry.trace import StatusCode

    span.set_attributes(
        {f"kernelexec.{name}": fields[name] for name in _OWN_ATTRIBUTES if fields.get(name) is not None}
    )
    span.set_attributes({f"kernelexec.usage.{name}": value for name, value in fields.get("usage") or ()})
    if error := fields.get("error") or ("CommandFailed" if fields.get("exit_code") else None):
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    if _is_tool_call(span) and os.environ.get(_CAPTURE_VARIABLE, "").strip().lower() in _CAPTURING:
        given = {name: fields[name] for name in ("code", "language", "command", "arguments") if name in fields}
        span.set_attribute("gen_ai.tool.call.arguments", json.dumps(given))
        if not error and (output := fields.get("output")) is not None:  # The conventions give a failure no result.
            text = output[:_LONGEST_OUTPUT]
            span.set_attribute(
                "gen_ai.tool.call.result", text if isinstance(text, str) else text.decode(errors="replace")
            )
    span.end()


def _is_tool_call(span: "Span") -> bool:
    """Goes by the name too, since ADK sets a span's attributes only as it ends."""
    operation = (getattr(span, "attributes", None) or {}).get("gen_ai.operation.name")
    return operation == "execute_tool" or str(getattr(span, "name", "")).startswith("execute_tool ")
