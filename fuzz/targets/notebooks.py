"""A notebook's JSON: only our own errors, or else every code cell in order."""

import io
import json

from fuzz import mutation
from fuzz.targets import Target
from kernelexec.cli import sources
from kernelexec.errors import KernelExecError


def check(data: bytes) -> bool:
    try:
        program = sources.load(io.BytesIO(data), "The input", ".ipynb", None)
    except KernelExecError:
        return False
    assert isinstance(program.language, str)
    if b"skip-execution" in data:
        return True
    try:
        entries = json.loads(data)["cells"]
    except ValueError:  # An encoding that only the command knows.
        return True
    expected = ("".join(entry["source"]) for entry in entries if entry["cell_type"] == "code")
    assert [cell.code for cell in program.cells] == [code for code in expected if code.strip()]
    return True


def seeds() -> list[bytes]:
    entries = [
        {"cell_type": "markdown", "source": "# Title"},
        {"cell_type": "code", "source": ["x = 'é'\n", "x"], "outputs": []},
        {"cell_type": "code", "source": "1"},
    ]
    described = ({"kernelspec": {"language": "python"}}, {"language_info": {"name": "R"}})
    return [mutation.to_lines({"cells": entries, "metadata": each, "nbformat": 4}) for each in described]


TARGET = Target(check, seeds, mutation.json_lines)
