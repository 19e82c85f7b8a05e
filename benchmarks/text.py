"""How many characters a model reads over whole analyses, beside the plain text of a stock kernel."""

import contextlib
import tempfile
from pathlib import Path

from benchmarks import engines
from benchmarks.analyses import ANALYSES, write_data
from benchmarks.measuring import expect
from benchmarks.report import Figures, print_table
from kernelexec import BuiltInCodeExecutor, CodeTool


def main() -> None:
    columns: dict[str, Figures] = {engines.BASELINE: {}, "with images": {}, "text only": {}}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), BuiltInCodeExecutor() as executor:
        write_data(Path(folder))
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        tool = CodeTool(executor)
        for name, cells in ANALYSES.items():
            with engines.stock() as new_session:
                run = new_session()
                columns[engines.BASELINE][name] = sum(len(run(cell).text) for cell in cells)
            uploads = {path: content for path, content in files.items() if path in cells[0]}
            replies = [tool.run({"code": cells[0]}, name, input_files=uploads)]
            replies += [tool.run({"code": cell}, name) for cell in cells[1:]]
            expect([reply.text for reply in replies if reply.is_error], [])
            columns["with images"][name] = sum(len(reply.text) for reply in replies)
            columns["text only"][name] = sum(len(reply.result.to_text()) for reply in replies if reply.result)
    print_table("Characters", {name: each | {"all": sum(each.values())} for name, each in columns.items()})
