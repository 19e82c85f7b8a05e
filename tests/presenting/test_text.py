"""The text that a model reads, and the display that a person sees."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelexec import Chart, ErrorInfo, ExecutionResult, FileChange, Image, OptionError, VariableChange

REASON = "KeyError: 'price'"


def failure(frames=1, value="'price'", **fields):
    traceback = "  File <cell>, line 1\n" * frames + f"KeyError: {value}"
    error = ErrorInfo(name="KeyError", value=value, traceback=traceback)
    return ExecutionResult(status="error", exit_code=1, error=error, **fields)


def test_the_whole_account():
    result = failure(
        output="42\n",
        stderr="careful\n",
        state="rolled_back",
        notices=["Mind this."],
        background_output="tick\n",
        images=[Image(mime_type="image/png", data="AAAA", width=4, height=3)],
        variables=[VariableChange(name="x", type="int", summary="1", change="created")],
        files=[FileChange(path="a\nb.csv", change="created", size=1200, mime_type="text/csv", data="AAAA")],
    )
    assert result.to_text().splitlines() == [
        "42",
        "stderr:",
        "careful",
        "  File <cell>, line 1",
        REASON,
        "The variables were rolled back to what they were before this cell.",
        "Output from earlier cells' background work:",
        "tick",
        "Image 1 (4x3)",
        "Variables:",
        "created x (int): 1",
        "Files:",
        r"created 'a\nb.csv' (1,200 bytes)",
        "Note: Mind this.",
    ]


@pytest.mark.parametrize("output", ["", " \n"])
def test_silence_still_says_something(output):
    assert ExecutionResult(output=output).to_text() == "The code ran and gave no output."


@pytest.mark.slow
@settings(derandomize=True, deadline=None)
@given(st.integers(1, 200) | st.integers(1, 5000), st.integers(0, 9000), st.integers(0, 300), st.integers(0, 300))
def test_the_budget_holds_and_keeps_the_error(budget, size, frames, notices):
    result = failure(frames, output="o" * size, stderr="e" * size, notices=["Mind this."] * notices)
    text = result.to_text(budget)
    assert 0 < len(text) <= budget
    assert REASON in text or (budget < len(REASON) and text == f"{REASON[: budget - 1]}…")
    if budget >= 200:
        assert text.count("Mind this.") >= min(notices, 1)
        assert "cut" in text or text == result.to_text(10**6)


def test_a_huge_error_leaves_room_for_the_rest():
    text = failure(value="v" * 10**5, output=f"first{'.' * 10**5}last", notices=["Mind this."]).to_text(1000)
    assert all(part in text for part in ("KeyError: v", "first", "last", "characters cut", "Mind this."))
    assert len(text) > 950


@pytest.mark.parametrize("option", [{"max_chars": 0}, {"max_chars": "9"}, {"max_images": -1}, {"max_images": None}])
def test_a_bad_limit_is_named(option):
    with pytest.raises(OptionError, match=next(iter(option))):
        ExecutionResult().to_openai("call", **option)


def test_the_repr_is_short():
    assert repr(ExecutionResult(output="42\n")) == r"<ExecutionResult status='ok' output='42\n'>"
    assert len(str(failure(value="v" * 9999, output="o" * 9999))) < 200


def test_jupyter_gets_no_markup_from_the_cell():
    markup = '"><script>'
    result = failure(
        value=markup,
        notices=[markup],
        images=[Image(mime_type=markup, data=markup, width=1, height=1)],
        variables=[VariableChange(name="x", type="str", summary=markup, change="created")],
        files=[FileChange(path=markup, change="created", size=1, mime_type="", data=None)],
        **dict.fromkeys(("output", "stderr", "background_output"), markup),
    )
    assert "<script" not in result._repr_html_()
    assert result._repr_html_().count("&quot;&gt;&lt;script&gt;") == 9


def test_pillow_is_not_imported_without_images():
    code = "import sys, kernelexec; kernelexec.ExecutionResult().to_openai('a'); sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_each_series_of_a_chart_has_its_own_line():
    def bars(**groups):
        return Chart(type="bar", bars=[{"group": name, "label": "a", "value": size} for name, size in groups.items()])

    chart = Chart(type="subplots", subplots=[bars(x=3, y=20), bars(x=-1)])
    image = Image(mime_type="image/png", data="AAAA", width=4, height=3, chart=chart)
    assert ExecutionResult(images=[image]).to_text().splitlines() == [
        "Image 1 (4x3): figure of 2 charts",
        "- bar chart",
        "  x: a: 3",
        "  y: a: 20",
        "- bar chart",
        "  x: a: -1",
    ]
