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
    If the tool fails, it raises `RuntimeError`.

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
            tools = {tool.name: tool for tool in portal.call(_list_tools, client)}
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


async def _list_tools(client: Client) -> list[types.Tool]:
    pages = [await client.list_tools()]
    while pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    return [tool for page in pages for tool in page.tools]


def _identifier(name: str, taken: Collection[str]) -> str:
    """Returns a name that Python accepts, such as `get_user` for `get-user` and `from_` for `from`."""
    name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    while keyword.iskeyword(name) or name in taken:
        name += "_"
    return name


def _function(tool: types.Tool, call: _Invoke) -> Callable[..., Any]:
    properties, required = tool.input_schema.get("properties", {}), tool.input_schema.get("required", ())
    originals: dict[str, str] = {}
    parameters, notes, none_means_absent = [], [], set()
    for original in sorted(properties, key=lambda name: name not in required):
        name, schema = _identifier(original, originals), properties[original]
        schema = schema if isinstance(schema, dict) else {}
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
    if tool.input_schema.get("additionalProperties"):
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


def _excludes_null(schema: dict[str, Any]) -> bool:
    kinds = schema.get("type") or []
    return bool(kinds) and "null" not in ([kinds] if isinstance(kinds, str) else kinds) and not schema.get("nullable")


def _value(tool: types.Tool, result: types.CallToolResult) -> Any:
    parts = list(map(_part, result.content))
    if result.is_error:
        raise RuntimeError("\n".join(part for part in parts if isinstance(part, str)) or f"{tool.name} failed")
    if (structured := result.structured_content) is not None:
        # Python servers put a value that is not an object under this key.
        is_wrapped = list((tool.output_schema or {}).get("properties", ())) == ["result"]
        return structured["result"] if is_wrapped and "result" in structured else structured
    return parts[0] if len(parts) == 1 else parts or None


def _part(block: types.ContentBlock) -> Any:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return base64.b64decode(block.data)
    return block.model_dump(mode="json", exclude_none=True)
