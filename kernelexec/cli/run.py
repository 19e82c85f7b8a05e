"""`kernelexec run`: a script or a notebook, cell by cell, in one session."""

import argparse
import contextlib
import dataclasses
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from kernelexec.api.blocking.sessions import Session
from kernelexec.cli import exit_codes, exit_output, flags, sources
from kernelexec.cli.charts import ChartFolder
from kernelexec.cli.reports import FinishedCell, JsonReport, LiveReport, RunReport
from kernelexec.cli.sources import Program
from kernelexec.cli.stand_in import HAND_OVER
from kernelexec.cli.workplace import open_workplace
from kernelexec.errors import ClosedError, KernelExecError, LimitError, OptionError
from kernelexec.kernel.languages import canonical
from kernelexec.kernel.transcript import MAX_DISPLAYS
from kernelexec.models import ExecutionResult

# The engine's default suits a model's context. A terminal or a pipe can take the most that it allows.
_MAX_OUTPUT = 100_000_000

_DESCRIPTION = """\
Run a script or a notebook cell by cell in one kernel, and save its charts.
Lines that start with `# %%` divide a Python script into cells. The run stops
at the first cell that fails, and exits with its code. The code runs in a
sandbox, where it can change the working directory and nothing else of yours.
It gets hidden files and keys, such as .env and .git, only if you name that
folder with --working-directory."""

_EXAMPLES = """\
examples:
  kernelexec run analysis.py
  kernelexec run report.ipynb --timeout 600 --output-dir figures
  kernelexec run -c '6 * 7' --json
  kernelexec run --session sales -c 'frame.describe()'"""
_RETRY_SECONDS = 0.05
_REFUSED_FILES = re.compile("No such file|Permission denied|Read-only file|not permitted|non-existent directory")


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "run",
        help="run a script, a notebook or a line of code",
        usage="%(prog)s [options] [FILE | -c CODE]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("file", nargs="?", metavar="FILE", help="a script or a notebook; - or none for standard input")
    source.add_argument("-c", dest="code", metavar="CODE", help="run this code")
    parser.add_argument("--language", metavar="NAME", help="the code's language (default: the file's, or python)")
    flags.add_output_dir_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON document at the end, and nothing else")
    parser.add_argument("--session", metavar="ID", help="continue this saved session, or start it, and save it after")
    flags.add_state_dir_flag(parser)
    flags.add_executor_flags(parser, max_output=_MAX_OUTPUT)
    parser.set_defaults(handler=_handle)


def _handle(arguments: argparse.Namespace) -> int:
    report: RunReport = JsonReport() if arguments.json else LiveReport()
    try:
        with _ending_in_order(), exit_output.forwarded_to(report.show_exit_output):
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


def _run_program(program: Program, arguments: argparse.Namespace, report: RunReport) -> tuple[str, int]:
    """Returns the run's status and exit code."""
    for notice in program.notices:
        print(f"kernelexec: {notice}", file=sys.stderr)
    # A query's result is a preview, which says what it leaves out.
    may_be_cut = arguments.max_output != _MAX_OUTPUT or canonical(program.language) == "sql"
    was_cut = False
    # Closing the session itself, unlike the executor, raises if it cannot be saved.
    with (
        open_workplace(arguments) as workplace,
        flags.open_executor(arguments, **workplace.options) as executor,
        executor.session("run" if arguments.session is None else arguments.session) as session,
    ):
        folder = ChartFolder(arguments.output_dir, workplace, arguments.mounts or ())
        for number, source in enumerate(program.cells, 1):
            call = session._handle.owner.cell(source.code, program.language)
            is_last = number == len(program.cells)
            call = dataclasses.replace(call, streams=True, is_last=is_last, is_last_if_it_exits=not source.may_raise)
            with _forwarding_interrupts(session) as interrupted:
                execution = session._handle.start(call)
                for event in execution.follow_blocking():
                    report.show_event(event)
                cell = FinishedCell(number, source, execution.result())
            try:
                cell.charts = folder.save(cell.result)
                if workplace.stand_in:
                    workplace.stand_in.hand_back()
                    cell.result = _explain_stand_in(cell.result)
            finally:
                report.show_cell(cell, len(program.cells))
            if interrupted.is_set():
                return "interrupted", exit_codes.INTERRUPTED
            if cell.stops_the_run:
                return cell.result.status, exit_codes.for_shell(cell.result.exit_code)
            was_cut |= cell.result.truncated
            if execution.exit_text is not None and not (source.may_raise or is_last):
                print(f"kernelexec: sys.exit() in cell {number} ended the run (see CHANGELOG.md).", file=sys.stderr)
                break
    if was_cut and not may_be_cut:
        raise LimitError(
            f"The output may be cut. A cell can print {_MAX_OUTPUT:,} characters, and show {MAX_DISPLAYS} values of "
            "a million each. Print long text, or write it to a file. To accept a cut, give a lower --max-output "
            "(see CHANGELOG.md)."
        )
    return "ok", 0


def _explain_stand_in(result: ExecutionResult) -> ExecutionResult:
    if not (result.exit_code and _REFUSED_FILES.search(result.errors)):
        return result
    notice = (
        "The code sees this folder without hidden files and keys, and in some sandboxes only by relative paths. "
        f"--mount PATH adds one file, and {HAND_OVER}."
    )
    return result.model_copy(update={"notices": [*result.notices, notice]})


@contextlib.contextmanager
def _ending_in_order() -> Iterator[None]:
    """Has a request to end unwind the run, so that the code's files are handed back."""

    def end(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        raise SystemExit(128 + number)

    numbers = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, end)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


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
