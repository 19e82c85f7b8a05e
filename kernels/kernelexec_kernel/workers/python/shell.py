"""ipykernel's shell, without its sockets, and with failures kept as data."""

from __future__ import annotations

import ast
import codeop
import contextlib
import functools
import linecache
import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

from ipykernel import zmqshell
from IPython.core.compilerop import CachingCompiler
from traitlets import Type
from traitlets.config import Config

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import (
    attribution,
    awaiting,
    displays,
    endings,
    own_modules,
    past,
    stops,
    streams,
    tracebacks,
)
from kernelexec_kernel.workers.python.inputs import Inputs
from kernelexec_kernel.workers.python.packages import SessionPackages
from kernelexec_kernel.workers.requests import command_failure, failure

_FIRST_WORD = re.compile(r"\s*(\w*)")
_PIP_INSTALL = re.compile(r"\bpip[\d.]*\s+(?:-\S+\s+)*install\b")
_BARE_REQUIREMENT = re.compile(r"(?<=\s)[A-Za-z][\w.,=!~*\[\]-]*[<>]=?\d[\w.,<>=!~*+]*(?=\s|$)")
_usual_warning = warnings.formatwarning
_LEADING_COMMENTS = re.compile(r"(?:[ \t]*(?:#.*)?\n)*")
_LEFT_TO_IPYTHON = re.compile(r"^\s*[%!]|await|async|__future__", re.MULTILINE)


class _PipFailed(Exception):
    """Ends the cell, whose next lines would fail for want of the package and hide the cause."""


class _CellCompiler(CachingCompiler):
    def __init__(self) -> None:
        super().__init__()
        # A cell is whole. This flag is for prompts, and turns "'(' was never closed" into "incomplete input".
        self.flags &= ~getattr(codeop, "PyCF_ALLOW_INCOMPLETE_INPUT", 0)
        self.source_folder = ""

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        """Names a cell.

        One that defines a function is also written to a file, since libraries such as numba look for one.
        """
        folder = self.source_folder if "def " in transformed_code else ""
        name = tracebacks.cell_name(number, folder)
        if folder:
            with contextlib.suppress(OSError):  # The cell can run without it.
                os.makedirs(folder, exist_ok=True)
                Path(name).write_text(transformed_code, "utf-8", "replace")
        return name


class ZMQInteractiveShell(zmqshell.ZMQInteractiveShell):
    """Libraries recognise a notebook by this class name, and only then produce rich output."""

    displayhook_class = Type(displays.ResultHook)  # type: ignore[assignment]
    display_pub_class = Type(displays.Publisher)  # type: ignore[assignment]
    compiler_class = Type(_CellCompiler)

    # IPython's are traits, which take a dozen calls to set.
    execution_count = 1
    last_execution_result = None

    cell_number = 0
    failure: Message
    """This has the `exit_code` and `error` of the running cell's latest failure."""
    exit_text: str | None = None
    """This is the text of the `SystemExit` that has ended the running cell with success."""
    statements_done = 0
    ended_at: int | None = None
    """If a statement of the running cell has raised, this many came before it."""
    answers: dict[str, str]
    """For the running cell's `%whos` and `%script` lines, this has what the host wants printed."""
    _depth = 0
    packages: SessionPackages

    def run(self, code: str, number: int) -> None:
        self.cell_number = self.execution_count = number
        self.statements_done, self.ended_at = 0, None
        past.note_start(number)
        if "_oh" not in self.user_ns:  # A cell has emptied `globals()`.
            self.user_ns.setdefault("__name__", "__main__")
            self.init_user_ns()
        try:
            own_modules.reload_imported(code)
        except BaseException as error:
            return self.fail(error)
        try:
            if not _run_plain(self, code, number):
                self.run_cell(code, store_history=True)
        finally:
            own_modules.report_stale(code)
            streams.flush()

    def init_history(self) -> None:
        self.history_manager = Inputs(shell=self, parent=self)
        past.follow(self)

    def init_user_ns(self) -> None:
        """Fills a new namespace. It also runs after `%reset`."""
        super().init_user_ns()
        self.push({"exit": endings.exit_cell, "quit": endings.exit_cell}, interactive=False)

    def tidy(self, number: int) -> None:
        """Drops what IPython keeps of a finished cell, so that a long session does not grow."""
        history: Any = self.history_manager
        history.db_input_cache.clear()
        getattr(history, "exceptions", {}).clear()
        self.forget(f"_i{number - displays.KEPT_RESULTS}")
        self.answers = {}
        self.last_execution_result = None  # A failure's frames would keep their locals alive.

    def forget(self, name: str) -> None:
        if name in self.user_ns_hidden and self.user_ns.get(name) is self.user_ns_hidden.pop(name):
            self.user_ns.pop(name, None)

    def transform_cell(self, raw_cell: str) -> str:
        # Plain Python skips IPython's transformers, which are slow, shift lines and can rewrite strings.
        if not self.is_automagic(raw_cell):
            with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError):
                warnings.simplefilter("ignore")
                ast.parse(raw_cell)
                return raw_cell if raw_cell.endswith("\n") else raw_cell + "\n"
        # IPython would drop blank lines, which shifts line numbers, and miss an indent or `%%magic` after a comment.
        lead = next(_LEADING_COMMENTS.finditer(raw_cell))[0]
        return str(lead + super().transform_cell(raw_cell[len(lead) :]))

    def is_automagic(self, cell: str) -> bool:
        """Tells whether a cell is one line that starts with a magic's bare name, such as `pwd`."""
        word = _FIRST_WORD.findall(cell)[0]
        return "\n" not in cell.strip() and word not in self.user_ns and self.find_line_magic(word) is not None

    def should_run_async(self, raw_cell: str, **details: Any) -> bool:
        return ("await" in raw_cell or "async" in raw_cell) and super().should_run_async(raw_cell, **details)

    async def run_code(self, code_obj: Any, result: Any = None, *, async_: bool = False) -> bool:
        self._depth += 1  # A magic may run a cell of its own.
        try:
            pending = eval(code_obj, self.user_global_ns, self.user_ns)
            if async_:
                await pending
        except BaseException as error:
            if result is not None:
                result.error_in_exec = error
            self.fail(error)
            return True
        finally:
            self._depth -= 1
        self.statements_done += not self._depth
        return False

    def fail(self, error: BaseException) -> None:
        self.ended_at = self.statements_done
        stops.remember(error, self.cell_number)
        past.note_ending(error)
        ending = error.args[0] if isinstance(error, _PipFailed) else endings.after_error(error)
        self.failure = ending or self.failure
        if isinstance(error, SystemExit) and not ending:
            self.exit_text = "" if error.code is None else "0"

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        error = (exc_tuple or sys.exc_info())[1]
        if error is not None and attribution.in_running_cell():
            self.fail(error)

    def showsyntaxerror(self, *_: Any, **__: Any) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror

    def system(self, cmd: str) -> None:
        """Serves `!command`. With no terminal in between, stdout and stderr stay apart."""
        self._run_command(self.var_expand(cmd, depth=1))

    def init_magics(self) -> None:
        super().init_magics()
        self.register_magic_function(self._pip, magic_name="pip")
        self._usual_whos = self.find_line_magic("whos")
        self.register_magic_function(self._whos, magic_name="whos")
        self.register_magic_function(self._script, magic_name="script")

    def _whos(self, line: str) -> None:
        """Sums up the session. With arguments, or after other code in the cell, it is IPython's table of variables."""
        if overview := self.answers.pop("%whos", None):
            print(overview)
        else:
            self._usual_whos(line)

    def _script(self, line: str) -> None:
        """Prints the script that makes a variable, a file or a cell's output, as in `%script total`."""
        advice = "Put `%script` and a variable, a file or a cell's number at the start of a line."
        print(self.answers.get(f"%script {line.strip()}", advice))

    def _pip(self, line: str) -> None:
        """Runs pip for this kernel, as in `%pip install scipy`."""
        # In a shell, `scipy>=1.12` would write a file named `=1.12`.
        line = _BARE_REQUIREMENT.sub(lambda found: shlex.quote(found[0]), line)
        self._run_command(f"{shlex.quote(sys.executable)} -m pip {line}", is_pip_magic=True)

    def _run_command(self, command: str, *, is_pip_magic: bool = False) -> None:
        status = subprocess.call(command, shell=True, executable=shutil.which("bash"))
        self.push({"_exit_code": status}, interactive=False)
        if _PIP_INSTALL.search(command):
            self.packages.refresh()
            if status > 0 and (is_pip_magic or self.packages.pip_advice):
                reason = f"pip install exited with code {status}. {self.packages.pip_advice}".strip()
                raise _PipFailed(failure("CommandFailed", reason, exit_code=status))
        if status:
            self.failure = command_failure(status)

    def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
        """Serves `%matplotlib`. Charts are captured whichever backend is asked for."""
        return None, "inline"

    def init_environment(self) -> None:
        """Does nothing, since ipykernel would ask child processes for colours."""

    def _tee(self, channel: str) -> Any:
        return contextlib.nullcontext()  # IPython would keep all printed text for ever.

    def _format_exception_for_storage(self, *_: Any, **__: Any) -> Message:
        return {}


def _format_warning(message: Any, category: type[Warning], filename: str, lineno: int, line: Any = None) -> str:
    """Leaves out the folders of a cell's or a library's file, and a library's line of code."""
    if tracebacks.is_users(filename):
        shown = os.path.basename(filename) if tracebacks.is_cell(filename) else filename
        return _usual_warning(message, category, shown, lineno, line or linecache.getline(filename, lineno))
    return _usual_warning(message, category, filename.rpartition("-packages/")[2], lineno, "")


@functools.cache
def get_shell() -> ZMQInteractiveShell:
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    config.InteractiveShell.display_page = True  # For `obj?`.
    # Completion by jedi imports modules and caches on disk; the namespace is enough.
    config.Completer.use_jedi = False
    shell: ZMQInteractiveShell = ZMQInteractiveShell.instance(config=config)
    shell.failure, shell.answers = {}, {}
    warnings.formatwarning = _format_warning
    shell.loop_runner = awaiting.run_cell_coroutine
    # Libraries look for `get_ipython` when they are imported, which may be outside any cell.
    shell.builtin_trap.__enter__()
    sys.argv[:] = [""]
    # As in a notebook: the workspace's modules come after the standard library's and before installed ones.
    installed = (index for index, entry in enumerate(sys.path) if os.path.basename(entry).endswith("-packages"))
    sys.path.insert(next(installed, 0), "")
    return shell


def _run_plain(shell: Any, code: str, number: int) -> bool:
    """Returns False, with nothing done, for a cell or a customised shell that needs more."""
    hooks = shell.events.callbacks
    if hooks["pre_run_cell"] or hooks["post_run_cell"] or shell.ast_transformers or _LEFT_TO_IPYTHON.search(code):
        return False
    if shell.ast_node_interactivity != "last_expr" or shell.logger.log_active or shell.is_automagic(code):
        return False
    source, flags = code if code.endswith("\n") else code + "\n", shell.compile.flags
    name = shell.compile.cache(source, number)
    try:
        statements = compile(source, name, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True).body
    except Exception:
        statements = []
    if not statements:
        del linecache.cache[name]
        return False
    shell.events.trigger("pre_execute")
    shell.history_manager.store_inputs(number, source, code)
    sys.displayhook = shell.displayhook
    try:
        for statement in statements:
            is_shown = statement is statements[-1] and type(statement) is ast.Expr
            tree = ast.Interactive([statement]) if is_shown else ast.Module([statement], [])
            compiled = compile(tree, name, "single" if is_shown else "exec", flags, dont_inherit=True)
            exec(compiled, shell.user_global_ns, shell.user_ns)
            shell.statements_done += 1
    except BaseException as error:
        shell.fail(error)
    finally:
        shell.events.trigger("post_execute")
    return True
