"""Executors: the simple front door, which takes code and a context and returns a plain dict."""

from kernelexec.executors.base import BaseCodeExecutor
from kernelexec.executors.builtin import BuiltInCodeExecutor
from kernelexec.executors.choice import executor_from_env
from kernelexec.executors.container import ContainerCodeExecutor
from kernelexec.executors.context import CodeExecutorContext
from kernelexec.executors.e2b import E2BCodeExecutor
from kernelexec.executors.local import UnsafeLocalCodeExecutor
from kernelexec.executors.ray import RayCodeExecutor
from kernelexec.executors.remote import RemoteCodeExecutor
from kernelexec.executors.vertex import VertexAiCodeExecutor

__all__ = [
    "BaseCodeExecutor",
    "BuiltInCodeExecutor",
    "CodeExecutorContext",
    "ContainerCodeExecutor",
    "E2BCodeExecutor",
    "RayCodeExecutor",
    "RemoteCodeExecutor",
    "UnsafeLocalCodeExecutor",
    "VertexAiCodeExecutor",
    "executor_from_env",
]
