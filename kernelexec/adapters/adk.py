"""Google ADK: a function tool, and a code executor for `LlmAgent(code_executor=...)`."""

import base64
import functools
import hashlib
import json
import mimetypes
import os
import pickle
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self, Unpack

from pydantic import ConfigDict, Field, PrivateAttr, ValidationError

from kernelexec.adapters.tool import CodeTool, SessionId, ToolReply
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.api.executors import executor_from_env
from kernelexec.api.keywords import ToolKeywords
from kernelexec.errors import KernelExecError, OptionError, UnsupportedError
from kernelexec.extras import requiring
from kernelexec.kernel.languages import PYTHON
from kernelexec.models import FileChange
from kernelexec.models.base import from_base64
from kernelexec.models.presenting.providers import MAX_IMAGES, caption
from kernelexec.models.presenting.text import MAX_CHARS

with requiring("adk", "google-adk"):
    from google.adk import code_executors
    from google.adk.agents.invocation_context import InvocationContext
    from google.adk.code_executors.code_execution_utils import CodeExecutionInput, CodeExecutionResult, File
    from google.adk.models.llm_request import LlmRequest
    from google.adk.sessions import Session
    from google.adk.tools.base_tool import BaseTool
    from google.adk.tools.tool_context import ToolContext
    from google.genai import types

__all__ = ["CodeExecutor", "code_tool"]

MAX_ARTIFACT_BYTES = 100_000_000
_MAX_REMEMBERED = 100_000


def code_tool(executor: BaseCodeExecutor | None = None, **options: Unpack[ToolKeywords]) -> BaseTool:
    """Returns a tool for `LlmAgent(tools=[...])` that shows the model text and charts.

    `options` are those of `CodeTool`.
    """
    return _AdkTool(executor, options)


class _Binding:
    """Holds an adapter's executor and sessions.

    ADK copies and pickles agents: a copy shares this, a pickle rebuilds it.
    """

    def __init__(self, executor: BaseCodeExecutor | Callable[[], BaseCodeExecutor] | None, options: ToolKeywords):
        self._recipe = executor, options
        if executor is None:
            executor = _default_executor(os.environ.get("SANDBOX_ENV"))
        self.tool = CodeTool(executor() if callable(executor) else executor, **options)
        self._digests: dict[tuple[str, str], bytes] = {}
        self._artifact_paths: dict[tuple[str, str], str] = {}
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(executor := self._recipe[0], BaseCodeExecutor):
            try:
                pickle.dumps(executor)
            except Exception as error:
                # Falling back on the default executor would drop this one's limits.
                raise UnsupportedError(
                    f"A running {type(executor).__name__} cannot be pickled. Give no executor, or give CodeExecutor "
                    f"a function that makes one, such as functools.partial({type(executor).__name__}, timeout=60)"
                ) from error
        return _Binding, self._recipe

    def was_sent(self, session_id: str, name: str, content: bytes, *, default: bool) -> bool:
        known = self._digests.get((session_id, name))
        return default if known is None else known == hashlib.sha256(content).digest()

    def record_sent(self, session_id: str, files: dict[str, bytes]) -> None:
        digests = {(session_id, name): hashlib.sha256(content).digest() for name, content in files.items()}
        with self._lock:
            self._digests.update(digests)
            _forget_oldest(self._digests)

    def name_artifact(self, session_id: str, path: str) -> str:
        """Returns a name that no other path of the session has had, or ADK would take this for a new version."""
        name = _artifact_name(path)
        with self._lock:
            while self._artifact_paths.setdefault((session_id, name), path) != path:
                name = f"_{name}"
            _forget_oldest(self._artifact_paths)
        return name


def _forget_oldest(remembered: dict[Any, Any]) -> None:
    while len(remembered) > _MAX_REMEMBERED:
        del remembered[next(iter(remembered))]


class _AdkTool(BaseTool):
    def __init__(self, executor: BaseCodeExecutor | None, options: ToolKeywords) -> None:
        self._binding = _Binding(executor, options)
        super().__init__(name=self._binding.tool.name, description=self._binding.tool.description)

    def _get_declaration(self) -> types.FunctionDeclaration:
        schema = self._binding.tool.parameters
        return types.FunctionDeclaration(name=self.name, description=self.description, parameters_json_schema=schema)

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> dict[str, Any]:
        reply = await self._binding.tool.arun(args, _conversation(tool_context.session))
        images = [types.Part.from_bytes(data=image.to_bytes(), mime_type=image.mime_type) for image in reply.images]
        return {"error" if reply.is_error else "output": reply.text, **({"images": images} if images else {})}

    async def process_llm_request(self, *, tool_context: ToolContext, llm_request: LlmRequest) -> None:
        await super().process_llm_request(tool_context=tool_context, llm_request=llm_request)
        model = getattr(tool_context._invocation_context.agent, "canonical_model", None)
        # ADK's clients for OpenAI drop the images in a tool's answer. Importing them would need that vendor's package.
        if any(kind.__module__.startswith("google.adk.integrations.openai.") for kind in type(model).__mro__):
            llm_request.contents = [sent for each in llm_request.contents for sent in (each, *self._images_in(each))]

    def _images_in(self, content: types.Content) -> list[types.Content]:
        """Returns a user's message with the images of this tool's answers, if they have any."""
        parts = []
        for answer in (part.function_response for part in content.parts or ()):
            if answer and answer.name == self.name and answer.parts:
                parts.append(types.Part(text=caption(answer.id)))
                blobs = filter(None, (each.inline_data for each in answer.parts))
                parts += [types.Part(inline_data=types.Blob(data=b.data, mime_type=b.mime_type)) for b in blobs]
        return [types.Content(role="user", parts=parts)] if parts else []


class CodeExecutor(code_executors.BaseCodeExecutor):
    """Runs the Python blocks in a model's replies. Charts and written files become artifacts.

    `executor` may be a function that makes one, which lets this be pickled. `fields` are ADK's own, such as
    `timeout_seconds` and `optimize_data_file`.
    """

    model_config = ConfigDict(extra="forbid")

    stateful: Literal[True] = True
    """Variables always last from one block to the next."""
    timeout_seconds: int | None = Field(default=None, gt=0)
    """The seconds that a block may take. The default is the executor's."""
    _binding: _Binding = PrivateAttr()

    def __init__(
        self,
        executor: BaseCodeExecutor | Callable[[], BaseCodeExecutor] | None = None,
        *,
        session_id: SessionId = None,
        max_chars: int = MAX_CHARS,
        max_images: int = MAX_IMAGES,
        **fields: Any,
    ) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise OptionError(
                "; ".join(f"Invalid {each['loc'][0]}: {each['msg']}" for each in error.errors())
            ) from None
        options: ToolKeywords = {
            "session_id": session_id,
            "languages": PYTHON,
            "max_chars": max_chars,
            "max_images": max_images,
        }
        self._binding = _Binding(executor, options)

    @property
    def executor(self) -> BaseCodeExecutor:
        """Returns the kernelexec executor that runs the code."""
        return self._binding.tool.executor

    def execute_code(
        self, invocation_context: InvocationContext, code_execution_input: CodeExecutionInput
    ) -> CodeExecutionResult:
        conversation = _conversation(invocation_context.session)
        session_id = self._binding.tool.session_id_for(conversation)
        try:
            files = self._files_to_send(invocation_context.session, session_id, code_execution_input.input_files)
        except OptionError as error:
            return CodeExecutionResult(stderr=f"Error: {error}", exit_code=1)
        options: dict[str, Any] = {"timeout": self.timeout_seconds, "input_files": files}
        reply = self._binding.tool.run(
            {"code": code_execution_input.code}, conversation, **{key: value for key, value in options.items() if value}
        )
        if reply.result is None:
            return CodeExecutionResult(stderr=reply.text, exit_code=1)
        self._binding.record_sent(session_id, files)
        text, artifacts = reply.text, list[File]()
        if invocation_context.artifact_service is not None:  # Without one, ADK raises on any output file.
            artifacts, left_out = self._artifacts(session_id, reply, reply.result.files)
            if left_out:
                text += f"\nNote: {left_out} of the files were too large or unreadable, and are not artifacts."
        # ADK takes any stderr for a failure, and then shows the model nothing else.
        stdout, stderr = ("", text) if reply.is_error else (text, "")
        return CodeExecutionResult(stdout, stderr, artifacts, reply.result.exit_code)

    def _files_to_send(self, session: Session, session_id: str, files: Iterable[File]) -> dict[str, bytes]:
        """Returns the input files that the session lacks.

        ADK sends all with every call, and a rewrite would undo edits.
        """
        contents = {file.name: _decode(file) for file in files}
        if not contents:
            return {}
        # ADK's record outlives this process, as a saved workspace does.
        processed = code_executors.CodeExecutorContext(dict(session.state)).get_processed_file_names()
        kept = {
            name
            for name, content in contents.items()
            if self._binding.was_sent(session_id, name, content, default=name in processed)
        }
        if kept:
            kept -= self._missing(session_id, kept)
        return {name: content for name, content in contents.items() if name not in kept}

    def _missing(self, session_id: str, names: set[str]) -> set[str]:
        """Returns the files that are no longer in the workspace, which an idle session may have lost."""
        try:
            present = {file.path for file in self.executor.session(session_id).list_files()}
        except KernelExecError:
            return set()
        return {name for name in names if os.path.normpath(name) not in present}

    def _artifacts(self, session_id: str, reply: ToolReply, changes: list[FileChange]) -> tuple[list[File], int]:
        """Returns the cell's files and charts, and the number of files left out."""
        artifacts: dict[str, File] = {}

        def add(path: str, content: bytes, mime_type: str) -> None:
            name = self._binding.name_artifact(session_id, path)
            artifacts[name] = File(name, content, mime_type)

        room, left_out = MAX_ARTIFACT_BYTES, 0
        for change in (change for change in changes if change.change != "deleted"):
            content = self._read(session_id, change) if change.size <= room else None
            if content is None:
                left_out += 1
            else:
                room -= len(content)
                # ADK reads an empty octet stream as its mark for a deleted artifact.
                add(change.path, content, change.mime_type if content else "text/plain")
        for image in reply.images:
            content = image.to_bytes()
            # Named by content, since a repeated name would hide the earlier chart behind a new version.
            stem = f"chart_{hashlib.sha256(content).hexdigest()[:8]}"
            add(f"{stem}{mimetypes.guess_extension(image.mime_type)}", content, image.mime_type)
        return list(artifacts.values()), left_out

    def _read(self, session_id: str, change: FileChange) -> bytes | None:
        if change.data is not None:
            return base64.b64decode(change.data)
        try:
            return self.executor.session(session_id).read_file(change.path)
        except KernelExecError:
            return None


@functools.cache
def _default_executor(choice: str | None) -> BaseCodeExecutor:
    """Returns one executor for each value of `SANDBOX_ENV`, so that the tool and the code executor share sessions."""
    return executor_from_env()


def _conversation(session: Session) -> str:
    """Returns a conversation's id, with its app and user, since ADK's session ids are unique only within those."""
    return "adk-" + hashlib.sha256(json.dumps([session.app_name, session.user_id, session.id]).encode()).hexdigest()


def _decode(file: File) -> bytes:
    if isinstance(file.content, bytes):
        return file.content
    try:
        return from_base64(file.content)
    except ValueError:
        raise OptionError(f"The content of the input file {file.name!r} should be bytes or base64") from None


def _artifact_name(path: str) -> str:
    """Returns a name that ADK's stores accept. With a colon, `user:x` would reach the user's other conversations."""
    name = re.sub(r"[:/\\\x00-\x1f]", "_", path).encode()[-200:].decode(errors="ignore")
    name = re.sub(r"^\s|[\s.]\Z", "_", name)
    return f"_{name}" if name.casefold() == "metadata.json" else name
