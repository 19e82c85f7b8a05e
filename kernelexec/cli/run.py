"""`kernelexec run`: a script or a notebook, cell by cell, in one session."""

import argparse
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kernelexec.api.sessions import Session
from kernelexec.cli import exit_codes, flags, sources
from kernelexec.cli.reports import ChartFolder, FinishedCell, JsonReport, LiveReport, Report
from kernelexec.cli.sources import Program
from kernelexec.errors import ClosedError, KernelExecError, OptionError
from kernelexec.models import ExecutionResult, ResultEvent

# The engine's default suits a model's context. A terminal or a pipe can take the most that it allows.
_MAX_OUTPUT = 2_000_000

_DESCRIPTION = """\
Run a script or a notebook cell by cell in one kernel, and save its charts.
Lines that start with `# %%` divide a Python script into cells. The run stops
at the first cell that fails, and exits with its code. The code runs in a
sandbox, where it can change the working directory and nothing else of yours."""

_EXAMPLES = """\
examples:
  kernelexec run analysis.py
  kernelexec run report.ipynb --timeout 600 --output-dir figures
  kernelexec run -c '6 * 7' --json
  kernelexec run --session sales -c 'frame.describe()'"""
_RETRY_SECONDS = 0.05


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "run",
        help="run a script, a notebook or a line of code",
        usage="%(prog)s [options] [FILE | -c CODE]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("file", nargs="?", metavar="FILE", help="a script or a notebook; - or none for standard input")
    source.add_argument("-c", dest="code", metavar="CODE", help="run this code")
    parser.add_argument("--language", metavar="NAME", help="the code's language (default: the file's, or python)")
    parser.add_argument(
        "--output-dir",
        metavar="DIR",
        type=os.path.expanduser,
        default="charts",
        help="where charts go (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document at the end, and nothing else")
    parser.add_argument("--session", metavar="ID", help="continue this saved session, or start it, and save it after")
    flags.add_state_dir_flag(parser)
    flags.add_executor_flags(parser, max_output=_MAX_OUTPUT)
    parser.set_defaults(handler=_handle)


def _handle(arguments: argparse.Namespace) -> int:
    report: Report = JsonReport() if arguments.json else LiveReport()
    try:
        status, exit_code = _run_program(_read_program(arguments), arguments, report)
    except KeyboardInterrupt:
        status, exit_code = "interrupted", exit_codes.INTERRUPTED
    except KernelExecError as error:
        report.finish("cannot_run", exit_codes.CANNOT_RUN, str(error))
        raise
    report.finish(status, exit_code)
    return exit_code


def _read_program(arguments: argparse.Namespace) -> Program:
    if arguments.code is not None:
        return sources.from_argument(arguments.code, arguments.language)
    if arguments.file is None and sys.stdin and sys.stdin.isatty():
        raise OptionError("Nothing to run: give a FILE or -c CODE, or pipe code in (see `kernelexec run --help`)")
    if arguments.file in (None, "-"):
        return sources.from_stdin(arguments.language)
    return sources.from_file(arguments.file, arguments.language)


def _run_program(program: Program, arguments: argparse.Namespace, report: Report) -> tuple[str, int]:
    """Returns the run's status and exit code."""
    workspace, options = _choose_workspace(arguments)
    folder = ChartFolder(Path(arguments.output_dir), workspace)
    # Closing the session itself, unlike the executor, raises if it cannot be saved.
    with (
        flags.open_executor(arguments, **options) as executor,
        executor.session("run" if arguments.session is None else arguments.session) as session,
    ):
        for number, source in enumerate(program.cells, 1):
            with _forwarding_interrupts(session) as interrupted:
                cell = FinishedCell(number, source, _run_cell(session, source.code, program.language, report))
            try:
                cell.charts = folder.save(cell.result)
            finally:
                report.show_cell(cell, len(program.cells))
            if interrupted.is_set():
                return "interrupted", exit_codes.INTERRUPTED
            if cell.result.exit_code:
                return cell.result.status, exit_codes.for_shell(cell.result.exit_code)
    return "ok", 0


def _choose_workspace(arguments: argparse.Namespace) -> tuple[Path, dict[str, Path | None]]:
    """Returns where the code will run, and the executor's options for that. A saved session stays where it began."""
    given: Path | None = arguments.working_directory
    directory = given or Path()
    if arguments.session is None:
        if "state_dir" in arguments:
            raise OptionError("--state-dir needs --session")
        return directory, {"working_directory": directory}
    store = flags.open_store(arguments)
    folder = store.folder(arguments.session)
    manifest = flags.read_manifest(folder)
    if manifest is None or manifest.expires < time.time():
        return directory, {"working_directory": directory, "state_dir": store.path}
    workspace = Path(manifest.working_directory or folder / "workspace")
    if given and given.resolve() != workspace.resolve():
        raise OptionError(f"Session {arguments.session!r} works in {workspace}, and cannot move to {given}")
    return workspace, {"working_directory": None, "state_dir": store.path}


def _run_cell(session: Session, code: str, language: str, report: Report) -> ExecutionResult:
    with contextlib.closing(session.stream(code, language)) as events:
        for event in events:
            report.show_event(event)
    assert isinstance(event, ResultEvent)
    return event.result


@contextlib.contextmanager
def _forwarding_interrupts(session: Session) -> Iterator[threading.Event]:
    """Makes Ctrl-C interrupt the cell, which can then clean up and report. A second one raises as usual.

    Yields an event that tells whether it was pressed, since a cell may catch the interrupt and succeed.
    """
    pressed, finished = threading.Event(), threading.Event()
    previous = signal.getsignal(signal.SIGINT)

    def interrupt() -> None:
        with contextlib.suppress(ClosedError):
            # The cell may not have reached the session yet.
            while not session.interrupt() and not finished.wait(_RETRY_SECONDS):
                pass

    def on_signal(*_: object) -> None:
        signal.signal(signal.SIGINT, previous)
        pressed.set()
        # A handler must not wait for the engine: the code that it suspended may hold one of the engine's locks.
        threading.Thread(target=interrupt, daemon=True).start()

    if previous is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, on_signal)
    try:
        yield pressed
    finally:
        finished.set()
        signal.signal(signal.SIGINT, previous)
