"""An MCP server's tools as host tools, with a real server over stdio."""

import asyncio
import sys

import pytest
from mcp import StdioServerParameters, types
from mcp.server import Server

from kernelexec import BuiltInCodeExecutor, OptionError
from kernelexec.adapters.mcp import host_tools
from kernelexec.tools import Tool
from support import run_ok

pytestmark = pytest.mark.slow

SERVER = """
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("crm")

@server.tool(name="list-customers")
def customers(country: str, limit: int = 1000) -> list[dict[str, int]]:
    "Lists the customers in a country."
    return [{"id": n} for n in range(limit)]

@server.tool()
def balance(id: int) -> int:
    if id < 0:
        raise ToolError("no such customer")
    return 2 * id

@server.tool()
def update(note: str | None = "unchanged", size: int = 5, label: str = None) -> dict[str, str]:
    return {"result": repr((note, size, label))}

server.run()
"""
CRM = StdioServerParameters(command=sys.executable, args=["-c", SERVER])


def test_a_cell_chains_the_tools_and_prints_only_the_answer():
    code = "sum(crm_balance(each['id']) for each in crm_list_customers('fr', limit=10))"
    with host_tools(CRM, prefix="crm_") as tools, BuiltInCodeExecutor(tools=tools) as executor:
        description = executor.tool_definition().description
        assert "crm_list_customers(country: str, limit: int = 1000): Lists the customers in a country." in description
        assert executor.execute(code)["output"] == asyncio.run(executor.aexecute(code))["output"] == "90\n"
        assert "no such customer" in executor.execute("crm_balance(-1)")["error"]["value"]
        assert executor.execute("crm_balance()")["error"]["name"] == "TypeError"


def test_an_explicit_none_is_never_replaced_by_a_default():
    with host_tools(CRM) as tools, BuiltInCodeExecutor(tools=tools) as executor:
        assert executor.execute("update()['result']")["output"] == repr("('unchanged', 5, None)") + "\n"
        assert executor.execute("update(None, label=None)['result']")["output"] == "'(None, 5, None)'\n"
        assert "size" in executor.execute("update(size=None)")["error"]["value"]


def test_an_unknown_name_is_refused():
    with pytest.raises(OptionError, match="It has: list-customers, balance"), host_tools(CRM, only=["balanse"]):
        pass


def server_of(schema, *, cursors=(None,), result=None):
    """Lists one tool on each page, which ends with the next of `cursors`. A tool's result is its arguments."""

    async def list_tools(context, params):
        page = cursors.index(params.cursor) + 1 if params and params.cursor in cursors[:-1] else 0
        tool = types.Tool(name=f"tool{page}", input_schema={"type": "object", **schema})
        return types.ListToolsResult(tools=[tool], next_cursor=cursors[page])

    async def call_tool(context, params):
        return result or types.CallToolResult(content=[], structured_content=params.arguments)

    return Server("echo", on_list_tools=list_tools, on_call_tool=call_tool)


@pytest.mark.parametrize("cursors", [("", "next", None), ("first", "next", "")], ids=["in the middle", "as the end"])
def test_an_empty_cursor(cursors):
    with host_tools(server_of({}, cursors=cursors)) as tools:
        assert list(tools) == ["tool0", "tool1", "tool2"]


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
BY_ID = {"properties": {"id": NUMBER, "key": NUMBER}, "required": ["id", "key"]}
BY_NAME = {"properties": {"user-name": TEXT, "key": TEXT}, "required": ["user-name", "key"]}
ENDLESS = {"anyOf": [BY_ID, {"$ref": "#/$defs/it"}]}


@pytest.mark.parametrize(
    ("schema", "signature"),
    [
        ({}, "(**others)"),
        ({"properties": {}}, "(**others)"),
        ({"required": ["id"]}, "(id, **others)"),
        ({"properties": {"id": NUMBER}, "additionalProperties": {}}, "(id: int = None, **others)"),
        ({"patternProperties": {"^[ik]": NUMBER}, "additionalProperties": False}, "(**others)"),
        ({"oneOf": [BY_ID, BY_NAME]}, "(key, id: int = None, user_name: str = None, **others)"),
        ({"allOf": [{"$ref": "#/$defs/it"}], "$defs": {"it": BY_ID}}, "(id: int, key: int, **others)"),
        ({"$ref": "#/$defs/it", "$defs": {"it": ENDLESS}}, "(id: int = None, key: int = None, **others)"),
        (BY_ID, "(id: int, key: int)"),
    ],
)
def test_a_call_that_fits_the_schema_reaches_the_server(schema, signature):
    with host_tools(server_of(schema)) as tools:
        tool = Tool("tool0", tools["tool0"])
        tool.check([], {"id": 1, "key": 2})
        assert (tool.headline(), tool.function(id=1, key=2)) == (f"tool0{signature}", {"id": 1, "key": 2})


def test_a_cell_picks_an_alternative_and_gets_a_picture_beside_structured_content():
    content = [types.TextContent(text='{"n": 1}'), types.ImageContent(data="iVBORw==", mime_type="image/png")]
    drawing = server_of({}, result=types.CallToolResult(content=content, structured_content={"n": 1}))
    with (
        host_tools(server_of({"oneOf": [BY_ID, BY_NAME]}), prefix="find_") as finders,
        host_tools(drawing, prefix="draw_") as drawers,
        BuiltInCodeExecutor(tools=finders | drawers, preload=[]) as executor,
    ):
        session = executor.session("both")
        run_ok(session, "found, drawn = find_tool0('k', user_name='Ada'), draw_tool0(**{'any thing': 1})")
        assert session.get_variable("found") == {"key": "k", "user-name": "Ada"}
        assert session.get_variable("drawn") == {"n": 1, "attachments": [b"\x89PNG"]}
