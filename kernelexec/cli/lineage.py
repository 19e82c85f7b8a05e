"""`kernelexec script` and `kernelexec rerun`: where a saved session's results came from, and making them again."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator

from kernelexec.api.blocking.sessions import Session
from kernelexec.cli import exit_codes, flags
from kernelexec.cli.charts import ChartFolder
from kernelexec.cli.reports import FinishedCell, LiveReport
from kernelexec.cli.sources import SourceCell
from kernelexec.cli.workplace import Workplace, open_workplace
from kernelexec.errors import RerunError, StateError
from kernelexec.models import TextEvent


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    script = _add(add_parser, "script", "print a plain Python program that makes one of a saved session's results")
    target = script.add_mutually_exclusive_group(required=True)
    target.add_argument("--variable", metavar="NAME", help="make this variable")
    target.add_argument("--file", metavar="PATH", help="make this file")
    target.add_argument("--cell", metavar="N", type=int, help="make this cell's output and charts")
    script.add_argument("--notebook", action="store_true", help="print it as a Jupyter notebook")
    script.set_defaults(handler=_script)

    rerun = _add(add_parser, "rerun", "bring a saved session up to date with changed files or edited cells")
    rerun.add_argument("--edit", metavar="N=CODE", type=_edit, action="append", help="replace a cell; may be repeated")
    rerun.add_argument("--repeat-effects", action="store_true", help="let cells use the network or write mounts again")
    flags.add_output_dir_flag(rerun)
    rerun.set_defaults(handler=_rerun)

    for parser in (script, rerun):
        flags.add_executor_flags(parser)


def _add(add_parser: Callable[..., argparse.ArgumentParser], name: str, summary: str) -> argparse.ArgumentParser:
    parser = add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.add_argument("--session", metavar="ID", required=True, help="a session that `kernelexec run` has saved")
    flags.add_state_dir_flag(parser)
    return parser


def _edit(text: str) -> tuple[int, str]:
    number, equals, code = text.partition("=")
    if not (equals and number.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r:.50} should be a cell's number and its code, as in '4=LATE = 30'")
    return int(number), code


@contextlib.contextmanager
def _saved_session(arguments: argparse.Namespace) -> Iterator[tuple[Session, Workplace]]:
    store = flags.open_store(arguments)
    if store.folder(arguments.session) not in store.survey():
        raise StateError(f"There is no session {arguments.session!r} in {store.path} (see `kernelexec sessions`)")
    with (
        open_workplace(arguments) as workplace,
        flags.open_executor(arguments, **workplace.options) as executor,
        executor.session(arguments.session) as session,
    ):
        yield session, workplace


def _script(arguments: argparse.Namespace) -> int:
    with _saved_session(arguments) as (session, _):
        script = session.script(variable=arguments.variable, file=arguments.file, cell=arguments.cell)
    print(json.dumps(script.to_notebook(), indent=1) if arguments.notebook else script.code.rstrip("\n"))
    return 0


def _rerun(arguments: argparse.Namespace) -> int:
    with _saved_session(arguments) as (session, workplace):
        try:
            results = session.rerun(dict(arguments.edit or ()), repeat_effects=arguments.repeat_effects)
        except RerunError as error:
            print(f"kernelexec: {str(error).replace('repeat_effects=True', '--repeat-effects')}", file=sys.stderr)
            return exit_codes.NOT_RERUN
        folder, report = ChartFolder(arguments.output_dir, workplace, arguments.mounts or ()), LiveReport()
        for result in results:
            report.show_event(TextEvent(type="stderr", text=f"kernelexec: Cell {result.execution_count} ran again.\n"))
            report.show_event(TextEvent(type="stdout", text=result.output))
            report.show_event(TextEvent(type="stderr", text=result.stderr))
            report.show_cell(FinishedCell(result.execution_count, SourceCell(""), result, folder.save(result)), 1)
    if not results:
        print("kernelexec: The session is up to date.", file=sys.stderr)
    return 0
