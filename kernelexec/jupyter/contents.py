"""The contents of Jupyter messages: checking those that arrive, and building those that leave."""

from fnmatch import fnmatchcase
from importlib import metadata
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from kernelexec.backends.execution import Execution
from kernelexec.jupyter.channels import Content
from kernelexec.models import ClearEvent, DisplayEvent, TextEvent
from kernelexec.options import Arguments


class SourceContent(Arguments):
    # Later versions of the protocol may add fields.
    model_config = ConfigDict(extra="ignore", strict=False)

    code: str


class ExecuteContent(SourceContent):
    silent: bool = False
    store_history: bool = True
    stop_on_error: bool = True
    user_expressions: dict[str, Any] | None = None


class Lookup(SourceContent):
    cursor_pos: Annotated[int, Field(ge=0)] | None = None
    detail_level: Literal[0, 1] = 0

    @property
    def cursor(self) -> int:
        return len(self.code) if self.cursor_pos is None else min(self.cursor_pos, len(self.code))


class HistoryQuery(Arguments):
    model_config = ConfigDict(extra="ignore", strict=False)
    hist_access_type: Literal["range", "tail", "search"] = "tail"
    output: bool = False
    session: int = 0
    start: int = 0
    stop: int | None = None
    n: Annotated[int, Field(ge=0)] | None = None
    pattern: str | None = None
    unique: bool = False

    def answer(self, sources: dict[int, str]) -> Content:
        """Returns the reply, given each cell's code by its number. There is one IPython session, number 1."""
        cells = sorted(sources.items())
        if self.hist_access_type == "range":
            lines = range(self.start, max(sources, default=0) + 1 if self.stop is None else self.stop)
            cells = [cell for cell in cells if cell[0] in lines and self.session in (0, 1)]
        elif self.hist_access_type == "search":
            cells = [cell for cell in cells if fnmatchcase(cell[1], self.pattern or "*")]
            if self.unique:
                cells = sorted({code: (number, code) for number, code in cells}.values())
        if self.hist_access_type != "range" and self.n is not None:
            cells = cells[max(len(cells) - self.n, 0) :]
        return {"status": "ok", "history": [(1, n, (code, None) if self.output else code) for n, code in cells]}


def kernel_info() -> Content:
    version = metadata.version("kernelexec")
    return {
        "status": "ok",
        "protocol_version": "5.3",
        "implementation": "kernelexec",
        "implementation_version": version,
        "banner": f"kernelexec {version}\n",
        "help_links": [],
        "supported_features": [],
        "language_info": {
            "name": "python",
            # The session's interpreter need not be ours, and asking it would wait for its running cell.
            "version": "3",
            "mimetype": "text/x-python",
            "file_extension": ".py",
            "pygments_lexer": "ipython3",
            "codemirror_mode": {"name": "ipython", "version": 3},
            "nbconvert_exporter": "python",
        },
    }


def completeness(code: str) -> Content:
    from IPython.core.inputtransformer2 import TransformerManager  # Slow to import, and only consoles ask.

    status, indent = TransformerManager().check_complete(code)
    return {"status": status, "indent": " " * (indent or 0)} if status == "incomplete" else {"status": status}


def output(event: TextEvent | DisplayEvent | ClearEvent, execution_count: int) -> tuple[str, Content]:
    """Returns the type and content of the message that shows `event`."""
    if isinstance(event, TextEvent):
        return "stream", {"name": event.type, "text": event.text}
    if isinstance(event, ClearEvent):
        return "clear_output", {"wait": event.wait}
    display = event.display
    bundle = {"data": display.data, "metadata": display.metadata}
    if display.is_result:
        return "execute_result", {**bundle, "execution_count": execution_count}
    transient = {"display_id": display.display_id} if display.display_id else {}
    return "update_display_data" if event.update else "display_data", {**bundle, "transient": transient}


def error(name: str, value: str, traceback: str | None = None) -> Content:
    return {"ename": name, "evalue": value, "traceback": (traceback or f"{name}: {value}").split("\n")}


def cell_error(execution: Execution) -> Content | None:
    """Returns why a cell failed, as a notebook sees it."""
    result = execution.result()
    if result.status == "ok":
        return None if execution.exit_text is None else error("SystemExit", execution.exit_text)
    if result.error is None:
        return error("SystemExit", str(result.exit_code))
    # A notebook goes on after a failed `!command`, though not after a failed `%%bash`.
    if result.error.name == "CommandFailed" and not execution.cell.code.lstrip().startswith("%%"):
        return None
    name = "KeyboardInterrupt" if result.status == "interrupted" else result.error.name
    return error(name, result.error.value, result.error.traceback)


def success(execute: ExecuteContent, number: int) -> Content:
    refusal = error("UnsupportedError", "user_expressions are not evaluated; run the expression as a cell")
    expressions = {name: {"status": "error", **refusal} for name in execute.user_expressions or ()}
    return {"status": "ok", "execution_count": number, "payload": [], "user_expressions": expressions}
