"""An MCP server's tools as host tools, with a real server over stdio."""

import asyncio
import sys

import pytest
from mcp import StdioServerParameters

from kernelexec import BuiltInCodeExecutor, OptionError
from kernelexec.adapters.mcp import host_tools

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
