"""The command as a shell runs it."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import docx
import pytest

from kernelexec.cli import main

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "kernelexec", "run"]
PNG = b"\x89PNG"


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def call(*arguments):
        try:
            code = main(["run", *arguments])
        except SystemExit as error:
            code = error.code
        return code, *capsys.readouterr()

    return call


@contextlib.contextmanager
def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *arguments], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_example(run, tmp_path):
    examples = shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path / "examples")
    code, out, err = run("--working-directory", str(examples), f"{examples}/analysis.py", "--output-dir", str(tmp_path))
    assert (code, err) == (0, f"Chart: {tmp_path / 'chart-1.png'}\n")
    assert "48 rows" in out
    assert docx.Document(examples / "report.docx").paragraphs[1].text.startswith("West grew fastest")
    assert (tmp_path / "chart-1.png").read_bytes().startswith(PNG)


def test_output_is_in_order_and_stops_at_the_first_failure(run):
    Path("data.csv").write_text("a,b")
    Path("a.py").write_text(
        "import sys\nprint(open('data.csv').read(), end='')\ndisplay(1)\nprint('warned', file=sys.stderr)\n2\n"
        "# %%\npass\n# %% Divide\n1 / 0\n# %%\nprint('never')"
    )
    code, out, err = run("a.py")
    assert (code, out) == (1, "a,b\n1\n2\n")
    assert err.startswith("warned\n") and err.count("ZeroDivisionError") == 1
    assert err.endswith("Stopped at cell 3 of 4 (Divide), which starts at line 9.\n")
    assert not Path("charts").exists()


@pytest.mark.parametrize(
    ("code", "expected"), [("raise SystemExit(7)", 7), ("raise SystemExit(256)", 1), ("while True: pass", 124)]
)
def test_exit_code_is_the_cells(run, code, expected):
    assert run("-c", code, "--timeout", "2")[0] == expected


def test_a_script_in_another_language(run):
    Path("a.sh").write_text("cat <<END\n# %%\nEND\n")
    assert run("a.sh") == (0, "# %%\n", "")


def test_json_and_charts(run, tmp_path):
    Path("charts").mkdir()
    Path("charts/chart-1.png").write_text("earlier")
    code, out, err = run(
        "--json",
        "-c",
        "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nprint('drawn')\n"
        "# %%\nplt.plot([2, 1])\nplt.savefig('own.png')\n"
        "# %%\ndisplay({'image/svg+xml': '<svg/>'}, raw=True)\nraise SystemExit(3)",
    )
    document = json.loads(out)
    assert (code, err) == (3, "")
    assert (document["status"], document["exit_code"]) == ("error", 3)
    assert document["output"].startswith("drawn\n")
    assert [cell["exit_code"] for cell in document["cells"]] == [0, 0, 3]
    names = ["charts/chart-2.png", "own.png", "charts/chart-3.png"]
    assert document["charts"] == [str(tmp_path / name) for name in names]
    assert Path("charts/chart-1.png").read_text() == "earlier"
    assert Path("charts/chart-2.png").read_bytes().startswith(PNG)


def test_flags_reach_the_kernel(run):
    Path("inner").mkdir()
    code = "import os\nprint(os.environ['A'], os.path.basename(os.getcwd()))\n# %%\nprint('x' * 100_000)"
    flags = ["--env", "A=b=c", "--working-directory", "inner", "--max-output", "500", "--language", "Py"]
    first, second = json.loads(run("-c", code, "--json", *flags)[1])["cells"]
    assert first["output"] == "b=c inner\n"
    assert second["truncated"] and len(second["output"]) < 1000


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "No such file"),
        (["."], "Is a directory"),
        (["a.py", "-c", "1"], "not allowed with"),
        (["-c", "1", "--timeout", "0"], "timeout"),
        (["-c", "1", "--env", "A"], "NAME=VALUE"),
        (["-c", "1", "--language", "cobol"], "cobol"),
        (["-c", "1", "--working-directory", "missing"], "not a directory"),
        (["-c", "1", "--python", "no-such-python"], "no-such-python"),
        (["-c", "1", "--mount", "missing:rw"], "'missing' does not exist"),
        (["-c", "1", "--max-memory", "1"], "max_memory"),
        (["-c", "1", "--package=./folder"], "./folder"),
        (["-c", "1", "--executor", "local", "--network"], "--network cannot"),
        (["-c", "1", "--executor", "local", "--mount", ".", "--isolation", "auto"], "--mount, --isolation cannot"),
        (["-c", "1", "--executor", "local", "--allow-module", "a", "--package", "a"], "--allow-module, --package"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, cause):
    code, out, err = run(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_the_sandbox_is_the_default(run, tmp_path_factory):
    file = tmp_path_factory.mktemp("elsewhere") / "a:b"
    file.touch()
    code = f"print(open({str(file)!r}).read() + 'read')\nopen({str(file)!r}, 'a').close()"
    assert run("-c", code)[:2] == (1, "")
    assert run("-c", code, "--mount", str(file), "--isolation", "landlock")[:2] == (1, "read\n")
    assert run("-c", code, "--mount", f"{file}:rw")[:2] == (0, "read\n")
    assert run("-c", code, "--executor", "local")[:2] == (0, "read\n")


def test_sandbox_flags_reach_the_kernel(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket\nsocket.create_connection({server.getsockname()})\nprint('connected')\n# %%\nimport csv"
        exit_code, out, err = run("-c", code, "--network", "--allow-module", "socket")
    assert (exit_code, out) == (1, "connected\n") and "csv" in err


def test_bad_input_still_gives_a_document(run):
    document = json.loads(run("missing.py", "--json")[1])
    assert (document["status"], document["exit_code"], document["cells"]) == ("cannot_run", 2, [])
    assert "missing.py" in document["message"]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"kernelexec {version('kernelexec')}\n"


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_standard_input(arguments):
    with started(*arguments) as process:
        assert process.communicate("x = 6\n# %%\nx * 7") == ("42\n", "")
        assert process.returncode == 0


def test_text_survives_an_ascii_locale(monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("PYTHONUTF8", "0")
    code = "print('café')".encode()
    assert subprocess.run(COMMAND, input=code, capture_output=True, check=True).stdout == "café\n".encode()


def test_output_directory_that_is_a_file(run):
    Path("charts").write_text("mine")
    code, _, err = run("-c", "display({'image/svg+xml': '<svg/>'}, raw=True)")
    assert (code, Path("charts").read_text()) == (2, "mine")
    assert "Not a directory" in err


@pytest.mark.parametrize(
    ("code", "flags"),
    [
        ("os.symlink(outside, 'charts')", []),
        ("os.symlink(outside, 'a')", ["--output-dir", "a/b", "--working-directory", "."]),
        ("os.symlink(outside, 'charts')", ["--isolation", "landlock"]),
    ],
)
def test_no_chart_is_saved_through_a_link(run, tmp_path_factory, code, flags):
    outside, chart = tmp_path_factory.mktemp("outside"), "display({'image/svg+xml': '<svg/>'}, raw=True)"
    for cell in (f"import os; outside = {str(outside)!r}; {code}; {chart}", chart):
        exit_code, _, err = run("-c", cell, *flags)
        assert (exit_code, "through a link" in err, list(outside.iterdir())) == (2, True, [])


def test_the_command_imports_nothing_that_a_cell_has_left():
    Path("argparse.py").write_text("raise SystemExit(9)")
    assert subprocess.run([*COMMAND, "--help"], capture_output=True).returncode == 0


def test_long_output_is_whole_or_the_run_fails(run):
    code, out, _ = run("-c", "print('\\n'.join(map(str, range(900_000))))")
    assert code == 0 and out.split() == list(map(str, range(900_000)))
    code, out, err = run("-c", "'x' * 2_000_000\n# %%\nprint('on')")
    assert (code, out.endswith("on\n"), "may be cut" in err) == (2, True, True)


def test_output_outlasts_the_limit_on_events(run, monkeypatch):
    monkeypatch.setattr("kernelexec.kernel.transcript._MAX_EVENT_BYTES", 600)
    assert run("-c", "print(1); display(); print('2' * 200)")[:2] == (0, f"1\n{'2' * 200}\n")


def test_a_cell_that_is_tagged_as_raising_may_raise_and_no_more(run):
    tagged = {"cell_type": "code", "metadata": {"tags": ["raises-exception"]}}
    cells = [tagged | {"source": code} for code in ("1 / 0", "print(2)", "import os; os._exit(3)", "print(4)")]
    Path("a.ipynb").write_text(json.dumps({"cells": cells}))
    code, out, err = run("a.ipynb")
    assert code != 0 and out == "2\n" and "ZeroDivisionError" in err and err.count("Stopped at cell") == 1


def test_ctrl_c_lets_the_cell_clean_up():
    code = "import time\ntry:\n print('ready')\n time.sleep(50)\nfinally:\n print('tidied')\n# %%\nprint('never')"
    with started("-c", code) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate()[0] == "tidied\n"
        assert process.returncode == 130


def test_closed_pipe_is_quiet():
    with started("-c", "import time\nwhile True:\n print('line')\n time.sleep(0.01)") as process:
        assert process.stdout.readline() == "line\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)
