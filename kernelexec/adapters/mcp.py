"""An MCP server's tools as host tools, so that a cell can chain them and print only the answer."""

import base64
import contextlib
import functools
import inspect
import keyword
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from kernelexec.errors import OptionError
from kernelexec.extras import requiring

with requiring("mcp", "mcp"):
    from anyio.from_thread import start_blocking_portal
    from mcp import Client, types

__all__ = ["host_tools"]

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
_Invoke = Callable[[dict[str, Any]], types.CallToolResult]


@contextlib.contextmanager
def host_tools(
    server: Any, *, only: Collection[str] | None = None, prefix: str = "", timeout: float | None = 300
) -> Iterator[dict[str, Callable[..., Any]]]:
    """Connects to an MCP server, and yields its tools as functions for an executor's `tools`.

    A function returns its tool's structured result if there is one, and otherwise its text, or bytes for a picture.
    Pictures, sounds and resources that come beside a structured result are added to it, as the list `attachments`.
    If the tool fails, the function raises `RuntimeError`.

    Args:
        server: An `mcp.Client` that is not connected yet, or what one takes, such as a URL or `StdioServerParameters`.
        only: The names of the tools to offer. The default is all. An unknown one raises `OptionError`.
        prefix: Text to put before each function's name.
        timeout: The seconds that a call may take.
    """
    client = server if isinstance(server, Client) else Client(server)
    # The client gets a thread of its own, so that the functions work under both the blocking and the async API.
    with start_blocking_portal() as portal, contextlib.ExitStack() as connected:
        connected.enter_context(portal.wrap_async_context_manager(client))
        try:
            tools = portal.call(_list_tools, client)
            functions: dict[str, Callable[..., Any]] = {}
            for name in tools if only is None else [only] if isinstance(only, str) else only:
                if name not in tools:
                    raise OptionError(f"The MCP server has no tool {name!r}. It has: {', '.join(tools)}")
                call = functools.partial(client.call_tool, name, read_timeout_seconds=timeout)
                functions[_identifier(prefix + name, functions)] = _function(
                    tools[name], functools.partial(portal.call, call)
                )
            yield functions
        finally:
            connected.close()  # Or the client's task groups would wrap the caller's exception in groups of their own.


async def _list_tools(client: Client) -> dict[str, types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor, sent = None, set[str | None]()
    while True:
        page, known = await client.list_tools(cursor=cursor), len(tools)
        tools |= {tool.name: tool for tool in page.tools}
        sent.add(cursor)
        cursor = page.next_cursor
        # An empty cursor is a cursor too. A server that means it as the end then starts over.
        if cursor is None or (cursor in sent and len(tools) == known):
            return tools


def _identifier(name: str, taken: Collection[str]) -> str:
    """Returns a name that Python accepts, such as `get_user` for `get-user` and `from_` for `from`."""
    name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    while keyword.iskeyword(name) or name in taken:
        name += "_"
    return name


def _function(tool: types.Tool, call: _Invoke) -> Callable[..., Any]:
    properties, required, is_open = _arguments(tool.input_schema, tool.input_schema)
    originals: dict[str, str] = {}
    parameters, notes, none_means_absent = [], [], set()
    for original in sorted(properties, key=lambda name: name not in required):
        name, schema = _identifier(original, originals), properties[original]
        originals[name] = original
        default = inspect.Parameter.empty if original in required else schema.get("default")
        if default is None and _excludes_null(schema):  # The signature shows None only for want of a default.
            none_means_absent.add(original)
        annotation = _TYPES.get(str(schema.get("type")), inspect.Parameter.empty)
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)
        )
        if note := " ".join(
            filter(None, [schema.get("description"), schema.get("enum") and f"One of {schema['enum']}."])
        ):
            notes.append(f"{name}: {note}")
    if is_open:
        parameters.append(inspect.Parameter(_identifier("others", originals), inspect.Parameter.VAR_KEYWORD))
    positional = list(originals)

    def function(*args: Any, **kwargs: Any) -> Any:
        given = {
            originals.get(name, name): value for name, value in [*zip(positional, args, strict=False), *kwargs.items()]
        }
        arguments = {name: each for name, each in given.items() if each is not None or name not in none_means_absent}
        return _value(tool, call(arguments))

    function.__doc__ = "\n\n".join(filter(None, [tool.description, "\n".join(notes)]))
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _arguments(schema: Any, root: Any, seen: tuple[str, ...] = ()) -> tuple[dict[str, Any], set[str], bool]:
    """Returns the arguments that a schema names, those that every call needs, and whether it takes others too.

    The server checks a call. So a schema counts as closed only if it says so, or is just a list of properties.
    """
    if not isinstance(schema, dict):
        return {}, set(), True
    required = set(schema.get("required") or ())
    properties = {name: each if isinstance(each, dict) else {} for name, each in schema.get("properties", {}).items()}
    choices = [[_arguments(each, root, seen) for each in schema.get(word, ())] for word in ("oneOf", "anyOf")]
    choices += [[_arguments(each, root, seen)] for each in schema.get("allOf", ())]
    if (reference := schema.get("$ref")) and reference not in seen:
        choices.append([_arguments(_referred(reference, root), root, (*seen, reference))])
    others = schema.get("additionalProperties")
    is_plain = bool(properties) and not any(choices) and not {"if", "dependentSchemas"} & schema.keys()
    is_open = "patternProperties" in schema or (not is_plain if others is None else others is not False)
    offered: dict[str, Any] = {}
    for alternatives in filter(None, choices):
        required |= set.intersection(*(needed for _, needed, _ in alternatives))
        for name, each in (pair for named, _, _ in alternatives for pair in named.items()):
            offered[name] = each if offered.get(name, each) == each else {}  # Alternatives may disagree on a type.
    for name in (*offered, *sorted(required)):
        properties.setdefault(name, offered.get(name, {}))
    return properties, required, is_open


def _referred(reference: str, root: Any) -> Any:
    """Returns the part of a schema that a `$ref` points to, or None if that is elsewhere."""
    document, _, path = reference.partition("#")
    for key in path.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return None if document else root


def _excludes_null(schema: dict[str, Any]) -> bool:
    kinds = schema.get("type") or []
    return bool(kinds) and "null" not in ([kinds] if isinstance(kinds, str) else kinds) and not schema.get("nullable")


def _value(tool: types.Tool, result: types.CallToolResult) -> Any:
    parts = list(map(_part, result.content))
    if result.is_error:
        raise RuntimeError("\n".join(part for part in parts if isinstance(part, str)) or f"{tool.name} failed")
    if (structured := result.structured_content) is None:
        return parts[0] if len(parts) == 1 else parts or None
    if attachments := [part for part in parts if not isinstance(part, str)]:  # The text repeats the structure.
        fields = structured if isinstance(structured, dict) else {"result": structured}
        return {**fields, _identifier("attachments", fields): attachments}
    # Python servers put a value that is not an object under this key.
    is_wrapped = list((tool.output_schema or {}).get("properties", ())) == ["result"]
    return structured["result"] if is_wrapped and "result" in structured else structured


def _part(block: types.ContentBlock) -> Any:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return base64.b64decode(block.data)
    return block.model_dump(mode="json", exclude_none=True)
