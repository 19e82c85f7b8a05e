"""Helpers that many tests share."""

import contextlib
import io
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import PIL.Image
import pytest

PATIENCE = 120
HANG = "import time\ntime.sleep(600)"
UNTIL_GO = "import os, time\nprint('begun', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)\n"


def cases(**named):
    """Parameters for `pytest.mark.parametrize`, each with its keyword as id."""
    return [pytest.param(*(each if type(each) is tuple else (each,)), id=name) for name, each in named.items()]


def run_ok(session, code, **options):
    result = session.run(code, **options)
    assert result.status == "ok", result.errors
    return result


def printed(session, code, **options):
    """The output of a cell that has to succeed."""
    return run_ok(session, code, **options).output.strip()


def kinds(result):
    """The kind of each of a result's notices. Tests look at these, and at the names and numbers in the text."""
    fields = dict(result)
    return [fields["notice_kinds"][text] for text in fields["notices"]]


def told(result, kind):
    """A result's notices of one kind, as one text."""
    return " ".join(text for text, its in zip(dict(result)["notices"], kinds(result), strict=True) if its == kind)


def others(result, kind):
    """A result's notices of every other kind."""
    return [text for text in result.notices if result.notice_kinds[text] != kind]


def numbers(text):
    return [int(each.replace(",", "")) for each in re.findall(r"\d+(?:,\d{3})*", text)]


def crash(session, code=""):
    """Runs a cell that crashes and is rolled back, and returns its other notices as one text."""
    result = session.run(f"{code}\nimport os; os._exit(77)")
    assert (result.exit_code, result.state) == (77, "rolled_back"), (result.errors, result.notices)
    return " ".join(others(result, "rolled_back"))


def wait_until(condition):
    """For changes that announce themselves in no way."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


@contextlib.contextmanager
def running(session, code=HANG):
    """Yields the future result of a cell that has begun. The cell is interrupted if it outlasts the block."""
    begun = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(session.run, f"print('begun')\n{code}", on_stdout=lambda _: begun.set())
        try:
            assert begun.wait(PATIENCE)
            yield result
        finally:
            if not result.done():
                session.interrupt()


def begun(session, then="", **options):
    """Returns a job that is running, and that goes on to `then` once there is a file named `go`."""
    job = session.submit(UNTIL_GO + then, **options)
    assert next(job.events()).text.startswith("begun")
    return job


def picture(kind="PNG", size=(30, 20), mode="RGB", **options):
    content = io.BytesIO()
    PIL.Image.new(mode, size, "teal").save(content, kind, **options)
    return content.getvalue()


def run_manuals_example(page, stand_ins):
    """Runs a page's `py` snippet, which names something that only the calling test can provide."""
    text = (Path(__file__).parent.parent / "docs" / page).read_text()
    code = text.partition("```py\n")[2].partition("```")[0]
    for named, real in stand_ins.items():
        code = code.replace(named, real)
    exec(code, {})
