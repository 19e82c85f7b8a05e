"""A session for each of Inspect's samples, as the sandbox environment `kernelexec`."""

import asyncio
import errno
import os
import re
import uuid
from typing import Any, ClassVar, Literal, overload

from pydantic import ConfigDict

from kernelexec.api.executors import BuiltInCodeExecutor
from kernelexec.api.sessions import AsyncSession
from kernelexec.errors import KernelError, LimitError, OptionError, ProcessError, UnsupportedError
from kernelexec.extras import requiring
from kernelexec.models import CommandResult
from kernelexec.options import PublicArguments

with requiring("inspect", "inspect-ai"):
    from inspect_ai import util

__all__ = ["Config", "SandboxEnvironment"]

_PART_BYTES = 32 * 2**20
_MAX_OUTPUT = 64 * 2**20
_NO_TIMEOUT = 24 * 3600
_CANNOT_EXECUTE = 126
# Files go through commands, so that they have the rights and the view of the sandbox's own user.
_READ = 'head -c 1 < "$1" > /dev/null && tail -c "+$2" < "$1" | head -c "$3"'
_CREATE = 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1"'
_APPEND = 'cat >> "$1"'
_ERRORS = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.EROFS)
_SETUP_SCRIPT = re.compile(r"/tmp/[A-Za-z0-9]{22}")
_TOOLS_FOLDER = re.compile(r"\.[0-9a-f]{16}(-v\d+)?")
_NO_PROFILE = "bash: /etc/profile: Permission denied\n"  # Each call of Inspect's `bash` begins so under Landlock.


class Config(PublicArguments):
    """The options of `BuiltInCodeExecutor` that a task can set. Those that are None have its defaults."""

    model_config = ConfigDict(strict=False)  # A log gives the tuples back as lists.

    isolation: str | None = None
    """The kind of sandbox to require."""
    max_memory: float | Literal["auto"] | None = "auto"
    """The MB that a sample may use."""
    max_disk: float | None = None
    """The MB that a sample's files may take."""
    max_processes: int | None = None
    """The most processes that a sample may have."""
    mounts: tuple[str, ...] | None = None
    """The host's paths that a sample sees, read-only."""
    network: bool | tuple[str, ...] | None = None
    """Whether a sample can reach the network, or the hosts that it can."""
    packages: tuple[str, ...] | None = None
    """Requirements to install for every sample."""
    python: str | None = None
    """Another interpreter or virtual environment."""


@util.sandboxenv(name="kernelexec")
class SandboxEnvironment(util.SandboxEnvironment):
    """One sample's sandbox. A tool can also run stateful cells in its `session`."""

    _executors: ClassVar[dict[object, BuiltInCodeExecutor]] = {}

    def __init__(self, session: AsyncSession) -> None:
        super().__init__()
        self.session = session

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Config:
        return Config(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: util.SandboxEnvironmentConfigType | None) -> None:
        if not isinstance(config, Config | None):
            raise OptionError("This sandbox's config should be a kernelexec.adapters.inspect_ai.Config, not a file")
        if config not in cls._executors:
            options = (config or Config()).model_dump(mode="json", exclude_none=True)
            options["idle_timeout"] = None  # A sample's processes have to outlast any wait for its model.
            cls._executors[config] = await asyncio.to_thread(BuiltInCodeExecutor, **options)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: util.SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        if executor := cls._executors.pop(config, None):
            await executor.aclose()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: util.SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, util.SandboxEnvironment]:
        await cls.task_init(task_name, config)
        return {"default": cls(cls._executors[config].async_session(uuid.uuid4().hex))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: util.SandboxEnvironmentConfigType | None,
        environments: dict[str, util.SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).session.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> util.ExecResult[str]:
        """Runs a command once. Its timeouts are reliable, so there is nothing for `timeout_retry` to repeat."""
        _require_own_user(user)
        limits = util.SandboxEnvironmentLimits
        most = min(limits.MAX_EXEC_OUTPUT_SIZE, _MAX_OUTPUT)
        done = await self._command(cmd, stdin=input, cwd=cwd, env=env, timeout=timeout or _NO_TIMEOUT, max_output=most)
        stdout, stderr = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
        if done.timed_out:
            raise util.SandboxTimeoutError(
                f"The command was killed after {timeout} s", stdout + stderr, reason="command"
            )
        if done.truncated:
            raise util.OutputLimitExceededError(limits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if done.exit_code == _CANNOT_EXECUTE and stderr == f"{cmd[0]}: {os.strerror(errno.EACCES)}\n":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        stderr += "".join(f"{each}\n" for each in (done.reason, *done.notices) if each)
        return util.ExecResult(done.exit_code == 0, done.exit_code, stdout, stderr.removeprefix(_NO_PROFILE))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _require_own_user(user)
        content = contents.encode() if isinstance(contents, str) else contents
        for start in range(0, len(content) or 1, _PART_BYTES):
            await self._on_file(_APPEND if start else _CREATE, file, stdin=content[start : start + _PART_BYTES])

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _require_own_user(user)
        content, limits = b"", util.SandboxEnvironmentLimits
        while True:
            part = (await self._on_file(_READ, file, str(len(content) + 1), str(_PART_BYTES))).stdout
            content += part
            if len(content) > limits.MAX_READ_FILE_SIZE:
                raise util.OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None)
            if len(part) < _PART_BYTES:
                return content.decode() if text else content

    async def _on_file(self, script: str, file: str, *arguments: str, stdin: bytes = b"") -> CommandResult:
        """Runs a script on a file, and raises the `OSError` that its message stands for."""
        command = ["bash", "-c", script, "bash", file, *arguments]
        done = await self._command(command, stdin=stdin, env={"LC_ALL": "C"}, max_output=_PART_BYTES)
        if done.exit_code:
            message = done.stderr.decode(errors="replace").strip()
            code = next((each for each in _ERRORS if message.endswith(os.strerror(each))), errno.EIO)
            raise OSError(errno.EACCES if code == errno.EROFS else code, done.reason or message, file)
        return done

    async def _command(self, command: list[str], **options: Any) -> CommandResult:
        """Runs a command. One that cannot start has failed as in a shell, since most errors end an evaluation."""
        if any("\0" in each for each in command):
            raise ValueError("embedded null byte")  # Inspect knows these words, and tells the model.
        try:
            return await self.session.command(await self._with_own_paths(command), **options)
        except (OptionError, ProcessError, LimitError) as error:
            return CommandResult(exit_code=_CANNOT_EXECUTE, stderr=f"The command was not run. {error}\n".encode())
        except KernelError as error:
            raise util.SandboxUnavailableError(str(error)) from error

    async def _with_own_paths(self, command: list[str]) -> list[str]:
        """Moves a sample's setup script to the session's temporary folder, in a sandbox that has no /tmp."""
        installs_tools = "/var/tmp" in command and any(map(_TOOLS_FOLDER.fullmatch, command))
        if not (installs_tools or any(map(_SETUP_SCRIPT.fullmatch, command))):
            return command
        folder = os.fsdecode((await self.session.command('printf %s "${TMPDIR:-/tmp}"')).stdout) or "/tmp"
        if installs_tools and folder != "/tmp":
            raise UnsupportedError(
                "Inspect's text_editor, bash_session and other injected tools need /var/tmp and /proc, which only the "
                "namespaces sandbox has. Use its bash and python tools, or see `kernelexec doctor`."
            )
        return [folder + each.removeprefix("/tmp") if _SETUP_SCRIPT.fullmatch(each) else each for each in command]


def _require_own_user(user: str | None) -> None:
    if user not in (None, "sandbox"):
        raise util.SandboxUserUnsupportedError(f"kernelexec's sandbox has one user, so nothing can run as {user!r}.")
