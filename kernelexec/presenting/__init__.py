"""The former home of `kernelexec.tool_definition`."""
