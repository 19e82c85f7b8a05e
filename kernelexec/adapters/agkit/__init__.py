"""AG-Kit's code executors and file tools, on kernelexec. It needs no other package."""

from kernelexec.adapters.agkit.executors import BuiltInCodeExecutor, UnsafeLocalCodeExecutor
from kernelexec.adapters.agkit.files import FilesystemToolkit, FileTool, LocalFileOperator
from kernelexec.adapters.agkit.results import Execution, OutputMessage, Result, ToolResult

__all__ = [
    "BuiltInCodeExecutor",
    "Execution",
    "FileTool",
    "FilesystemToolkit",
    "LocalFileOperator",
    "OutputMessage",
    "Result",
    "ToolResult",
    "UnsafeLocalCodeExecutor",
]
