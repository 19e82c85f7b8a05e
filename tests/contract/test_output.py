import re

import pytest

from support import cases, printed, run_ok

PRELUDE = "import ctypes, io, logging, os, subprocess, sys, warnings\nfrom IPython.display import *\n"

# The front reads these outputs, and is the same with no sandbox, in a container and on Ray.
in_the_front = pytest.mark.whole_on("namespaces", "landlock", "portable")


@in_the_front
@pytest.mark.parametrize(
    "code",
    cases(
        binary="sys.stdout.buffer.write('é\\n'.encode());",
        descriptor="os.write(1, 'é\\n'.encode());",
        original="print('é', file=sys.__stdout__)",
        c_printf="ctypes.CDLL(None).printf('é\\n'.encode());",
        system="os.system('echo é');",
        child="subprocess.run(['echo', 'é'], stdout=sys.stdout);",
        device="with open('/dev/stdout', 'w') as out: print('é', file=out)",
        split_character="os.write(1, b'\\xc3'); os.write(1, b'\\xa9\\n');",
        thread="import threading\nt = threading.Thread(target=print, args='é'); t.start(); t.join()",
        colours="print('\\x1b[1;31mé\\x1b[0m')",
        progress="for n in range(999): print(f'{n}/999', end='\\r')\nprint('é')",
        spinner="import time\nprint('|', end=''); time.sleep(0.1); print('\\bé')",
        crlf="print('é', end='\\r\\n')",
        rewrapped="sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')\nprint('é')",
        reconfigured="sys.stdout.reconfigure(encoding='utf-8', write_through=False)\nprint('é')",
        reopened="sys.stdout = os.fdopen(sys.stdout.fileno(), 'w')\nprint('é')",
    ),
)
def test_ways_to_print(session, code):
    result = run_ok(session, PRELUDE + code)
    assert (result.stdout, result.output, result.errors) == ("é\n", "é\n", "")
    after = session.run("print('next')")
    assert (after.output, after.background_output) == ("next\n", "")


@in_the_front
@pytest.mark.parametrize(
    "code",
    cases(
        log="logging.warning('careful')",
        warn="warnings.warn('careful')",
        c="ctypes.CDLL(None).perror(b'careful');",
        shell="!echo careful >&2",
    ),
)
def test_stderr_is_apart_and_is_no_failure(session, code):
    result = run_ok(session, PRELUDE + code)
    assert "careful" in result.stderr
    assert (result.output, result.errors) == ("", result.stderr)


@in_the_front
@pytest.mark.parametrize(
    "code",
    cases(
        replaced="sys.stdout = sys.stderr = io.StringIO()",
        none="sys.stdout = None",
        deleted="del sys.stdout",
        closed="sys.stdout.close()",
        descriptor_closed="os.close(1)",
        silenced="os.dup2(os.open(os.devnull, os.O_WRONLY), 1);",
        ascii="sys.stdout.reconfigure(encoding='ascii')",
        non_blocking="os.set_blocking(1, False)",
    ),
)
def test_a_cell_cannot_silence_later_ones(session, code):
    session.run(PRELUDE + code)
    assert printed(session, "print('é' * 200_000, 'end')").endswith("é end")


def test_output_keeps_its_order(session):
    result = run_ok(session, "print(1)\n!echo 2\ndisplay(3)\nprint(4, end='')\n5")
    assert (result.output, result.stdout) == ("1\n2\n3\n4\n5\n", "1\n2\n4")


def test_text_that_is_not_unicode_costs_only_itself(session):
    code = "import os\nprint('a\\ud800b'); os.write(1, b'c\\xffd\\n'); display({'text/plain': 'e\\udfff'}, raw=True)"
    assert re.fullmatch("a.b\nc.d\ne.", printed(session, code))


def test_a_flood_keeps_its_ends_and_counts_the_rest(fragile_session):
    result = run_ok(fragile_session, "print('<' + 'x' * 5_000_000 + '>')")
    head, count, tail = re.fullmatch(r"(<x+)\n\[\.\.\. ([\d,]+) .*\n(x+>\n)", result.output).groups()
    assert len(head) + int(count.replace(",", "")) + len(tail) == 5_000_003
    assert result.truncated and len(result.output) <= 2000
    assert not fragile_session.run("1").truncated


def test_text_arrives_while_the_cell_runs(session):
    seen = []

    def stop(text):
        seen.append(text)
        session.interrupt()

    result = session.run("import sys, time\nsys.stderr.write('early')\ntime.sleep(600)", on_stderr=stop)
    assert (seen, result.status) == (["early"], "interrupted")


def test_a_stream_has_typed_events_in_order(session):
    events = list(session.stream("print('a', end=''); display(1); 2"))
    assert [event.type for event in events] == ["stdout", "display", "display", "result"]


def test_an_earlier_cells_thread_is_background_and_its_pool_is_not(session):
    start = """
import threading, concurrent.futures
go = threading.Event()
late = threading.Thread(target=lambda: go.wait() and print('late')); late.start()
pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(int).result()
"""
    run_ok(session, start)
    result = run_ok(session, "go.set(); late.join(); pool.submit(print, 'mine').result()")
    assert (result.output, result.background_output) == ("mine\n", "late\n")


def test_a_display_keeps_its_whole_bundle(session):
    (display,) = run_ok(session, "import pandas\npandas.DataFrame({'price': [3]})").displays
    assert display.is_result and "<table" in display.data["text/html"] and "price" in display.data["text/plain"]


@in_the_front
@pytest.mark.parametrize(
    ("code", "output"),
    cases(
        markdown=("Markdown('**b**')", "**b**"),
        json=("JSON({'a': 1})", '{"a": 1}'),
        cleared=("print(1); clear_output(); print(2)", "2"),
        updated=("display(1, display_id=True).update(2)", "2"),
        captured=("%%capture\nprint(1); display(2)", ""),
    ),
)
def test_displays_read_as_text(session, code, output):
    run_ok(session, PRELUDE)
    assert printed(session, code) == output


@pytest.mark.parametrize("depth", [300, 5000])
@pytest.mark.parametrize("place", ["{'application/json': deep}", "{}, metadata={'a': deep}"])
def test_json_nested_too_deeply_is_dropped(session, depth, place):
    run_ok(session, f"deep = []\nfor _ in range({depth}): deep = [deep]")
    result = run_ok(session, f"display({{'text/plain': 'tree'}} | {place}, raw=True)")
    assert (result.output, result.state, result.truncated) == ("tree\n", "kept", True)
