"""The table of operations: each request that a caller can make of a session.

An operation is a class whose fields are its arguments and whose type argument is its result. The blocking and async
APIs, the HTTP route and the call on Ray all follow from it. docs/architecture.md shows how to add one.
"""

from kernelexec.operations import files, jobs, lineage, processes, sessions, state
from kernelexec.operations.base import OPERATIONS, Operation

__all__ = ["OPERATIONS", "Operation", "files", "jobs", "lineage", "processes", "sessions", "state"]
