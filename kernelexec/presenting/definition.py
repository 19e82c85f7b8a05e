"""Moved to `kernelexec.tool_definition`."""

from kernelexec.tool_definition import ToolDefinition

__all__ = ["ToolDefinition"]
