"""A result for a person, at a prompt or in Jupyter."""

from html import escape

from kernelexec.models.base import brief
from kernelexec.models.outcome import Outcome, remarks
from kernelexec.models.presenting.text import describe_file, describe_status, describe_variable

_RED, _AMBER = "#e5484d22", "#ffb22422"


def result_repr(result: Outcome) -> str:
    texts = {
        "status": result.status,
        "state": "" if result.state == "kept" else result.state,
        "output": result.output,
        "error": f"{result.error.name}: {result.error.value}" if result.error else "",
        "stderr": result.stderr,
    }
    fields = [f"{name}={brief(text)}" for name, text in texts.items() if text]
    counts = {name: len(getattr(result, name)) for name in ("images", "files", "variables", "findings", "notices")}
    return f"<ExecutionResult {' '.join([*fields, *(f'{name}={count}' for name, count in counts.items() if count)])}>"


def result_html(result: Outcome) -> str:
    """Returns a result as HTML. What the cell wrote is escaped, and its own HTML left out: the page is not
    sandboxed.
    """
    error = result.error
    blocks = [
        _block(result.output),
        _block(result.stderr, _AMBER),
        *(image._repr_html_() for image in result.images),
        _block(error.traceback or f"{error.name}: {error.value}", _RED) if error else "",
        _block(describe_status(result), _RED),
        _block("\n".join(remarks(result)), _AMBER),
        _folded("Background output", result.background_output),
        _folded(f"Variables ({len(result.variables)})", "\n".join(map(describe_variable, result.variables))),
        _folded(f"Files ({len(result.files)})", "\n".join(map(describe_file, result.files))),
    ]
    # The classes keep MathJax from reading the cell's text as TeX.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks) or "<em>No output</em>"}</div>'


def _block(text: str, colour: str = "none") -> str:
    style = f"margin:0;padding:4px;white-space:pre-wrap;background:{colour}"
    return f'<pre style="{style}">{escape(text.rstrip())}</pre>' if text.strip() else ""


def _folded(label: str, text: str) -> str:
    return f"<details><summary>{label}</summary>{_block(text)}</details>" if text.strip() else ""
