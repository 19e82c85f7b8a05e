"""The record of a session's cells, kept on disk beside its workspace."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from kernelexec.background import offload
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.transcript import Transcript
from kernelexec.models import Display, ExecutionResult
from kernelexec.models.outcome import finding_lines
from kernelexec.models.presenting.overview import FileOrigin

FULL_OUTPUT_BYTES = 128 * 2**20
"""Once the record is this large, further cells are kept without their output."""
MAX_JOURNAL_BYTES = 256 * 2**20

_QUICK_CHARACTERS = 10_000

Record = dict[str, Any]


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path

    async def add_cell(
        self, code: str, language: str, transcript: Transcript, result: ExecutionResult, *, rerun: int | None = None
    ) -> None:
        """`rerun` is the number that a rerun has used up, if the cell is a part of one."""
        outputs = _outputs(transcript, result)
        marks = [] if result.status == "ok" else ["raises-exception"]
        if result.state == "rolled_back":
            marks.append("rolled-back")
        record = {
            "cell": result.execution_count,
            "language": language,
            "code": code,
            "marks": marks,
            "outputs": outputs,
            **({"rerun": rerun} if rerun else {}),
        }
        is_small = len(code) + len(result.output) + len(result.errors) < _QUICK_CHARACTERS
        if is_small and not result.images and all(len(each.data) == 1 for each in result.displays):
            self._append(record)  # Going to a thread would cost more.
        else:
            await offload(self._append, record)
        if result.files:  # On a line of its own, which can be read without the output.
            sizes = {each.path: None if each.change == "deleted" else each.size for each in result.files}
            self._append({"wrote": sizes, "by": result.execution_count, **({"in": rerun} if rerun else {})})

    def add_inputs(self, *, variables: Mapping[str, str] | None = None, files: Sequence[str] = ()) -> None:
        """Records what the host has put into the session: variables by name and type, and files by path."""
        if variables or files:
            self._append({"variables": variables or {}, "files": files})

    def mark_undone(self, cells: list[int]) -> None:
        self._append({"undone": cells})

    def uploads(self) -> Counter[str]:
        """Returns how many times each file is among the host's inputs."""
        return Counter(path for record in self._records(b'{"variables"') for path in record["files"])

    def file_origins(self, sizes: Mapping[str, int], uploads: Counter[str]) -> dict[str, FileOrigin]:
        """Returns where the files with these sizes came from, if that is known. The one written last comes last.

        `uploads` also counts those that have yet to be recorded.
        """
        if self.is_full:
            return {}
        records = list(self._records((b'{"variables"', b'{"wrote"', b'{"undone"')))
        undone = {cell for record in records for cell in record.get("undone", ())}
        records.append({"files": uploads - Counter(path for record in records for path in record.get("files", ()))})
        origins: dict[str, FileOrigin] = {}
        for record in records:
            for path in record.get("files", ()):
                origins.pop(path, None)
                origins[path] = FileOrigin(is_upload=True)
            for path, size in record.get("wrote", {}).items():
                # An undo cannot take every file back, and one that has the size which the cell gave it may have stayed.
                is_undone = record.get("in", record["by"]) in undone
                if is_undone and size != sizes.get(path):
                    continue
                earlier = origins.pop(path, FileOrigin())
                if size is not None and not is_undone:
                    origins[path] = earlier._replace(cell=record["by"])
        return origins

    def python_sources(self) -> dict[int, str]:
        """Returns the code of each Python cell, by its number."""
        return {record["cell"]: record["code"] for record in self._records() if record.get("language") == PYTHON}

    @property
    def is_full(self) -> bool:
        return self._path.exists() and self._path.stat().st_size >= MAX_JOURNAL_BYTES

    def cells(self) -> list[Record]:
        """Returns each cell as it last ran, with its `marks` and the `variables` and `files` that came before it."""
        records = list(self._records())
        undone = {cell for record in records for cell in record.get("undone", ())}
        cells: list[Record] = []
        latest: dict[int, Record] = {}
        inputs: Record = {"variables": {}, "files": []}
        for record in records:
            for number in latest.keys() & record.get("undone", ()):
                latest[number]["marks"].append("undone")
            if "variables" in record:
                inputs = {
                    "variables": inputs["variables"] | record["variables"],
                    "files": inputs["files"] + record["files"],
                }
            elif "rerun" in record:
                if record["rerun"] not in undone and record["cell"] in latest:
                    latest[record["cell"]].update(record)
            elif "cell" in record:
                cells.append(record | inputs)
                latest[record["cell"]], inputs = cells[-1], {"variables": {}, "files": []}
        return cells

    def cells_in_effect(self) -> Iterator[tuple[int, str, str, Literal["ok", "failed", "stopped"]]]:
        """Yields the number, language, code and ending of each cell that was not taken back."""
        for cell in self.cells():
            errors = [each["ename"] for each in cell["outputs"] if each["output_type"] == "error"]
            if not {"undone", "rolled-back"} & set(cell["marks"]):
                is_stopped = bool({"Timeout", "Interrupted"} & set(errors))
                yield (
                    cell["cell"],
                    cell["language"],
                    cell["code"],
                    "stopped" if is_stopped else "failed" if errors else "ok",
                )

    def shown_by(self, number: int) -> tuple[str, list[str]]:
        """Returns the text and the pictures of a cell's output."""
        outputs = [each for cell in self.cells() if cell["cell"] == number for each in cell["outputs"]]
        texts, pictures = [], []
        for each in outputs:
            data = each.get("data", {})
            if picture := data.get("image/png") or data.get("image/jpeg"):
                pictures.append(picture)
            elif each.get("name") != "stderr":
                texts.append(each.get("text") or f"{data.get('text/plain', '')}\n")
        return "".join(texts), pictures

    def _append(self, record: Record) -> None:
        # A full disk must not fail the cell that has just run.
        with contextlib.suppress(OSError), self._path.open("ab") as file:
            if file.tell() > FULL_OUTPUT_BYTES and record.get("outputs"):
                record["outputs"] = [_stream("stderr", "[The output was not kept: the session's record is full.]\n")]
            if file.tell() < MAX_JOURNAL_BYTES or "undone" in record:
                # The line break comes first, so that a line cut short by a kill spoils no other.
                file.write(b"\n" + json.dumps(record).encode())

    def _records(self, prefix: bytes | tuple[bytes, ...] = b"") -> Iterator[Record]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in (each for each in file if each.startswith(prefix)):
                with contextlib.suppress(ValueError):
                    yield json.loads(line)


def _outputs(transcript: Transcript, result: ExecutionResult) -> list[Record]:
    outputs = [
        _stream("stdout", piece) if isinstance(piece, str) else _display(piece, result.execution_count)
        for piece in transcript.in_order()
    ]
    # Pictures that were only written to files come last among the images.
    written = result.images[len(transcript.images) :]
    outputs += [_display(Display(data={image.mime_type: image.data}), 0) for image in written]
    if result.stderr:
        outputs.append(_stream("stderr", result.stderr))
    outputs += [_stream("stderr", f"{line}\n") for line in finding_lines(result)]
    if result.status != "ok":
        error = result.error
        name, value = (error.name, error.value) if error else ("Failed", f"exit code {result.exit_code}")
        traceback = error.traceback.split("\n") if error else [f"{name}: {value}"]
        outputs.append({"output_type": "error", "ename": name, "evalue": value, "traceback": traceback})
    return outputs


def _stream(name: str, text: str) -> Record:
    return {"output_type": "stream", "name": name, "text": text}


def _display(display: Display, number: int) -> Record:
    # A notebook may hold other things than text only under a JSON type.
    data = {
        kind: content
        for kind, content in display.data.items()
        if isinstance(content, str) or (kind.startswith("application/") and kind.endswith(("/json", "+json")))
    }
    output = {"output_type": "display_data", "data": data, "metadata": display.metadata}
    return output | {"output_type": "execute_result", "execution_count": number} if display.is_result else output
