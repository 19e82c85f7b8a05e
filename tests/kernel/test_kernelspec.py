"""Installed Jupyter kernels, driven through the bridge."""

import json
import os
import select
import uuid

import pandas as pd
import pytest

from kernelexec import KernelStartError, UnsafeLocalCodeExecutor, VariableError
from kernelexec.kernel.requests import Complete, Inspect

pytestmark = pytest.mark.slow

# A kernel that is not IPython. It takes interrupts by message.
PLAIN_KERNEL = """
import time
from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel

class Plain(Kernel):
    implementation, implementation_version, banner, language_info = "plain", "1", "", {"name": "text"}

    async def do_execute(self, code, silent, **_):
        try:
            while code == "wait":
                time.sleep(0.05)
        except KeyboardInterrupt:
            code = "fail"
        if code == "fail":
            return {"status": "error", "ename": "Oops", "evalue": "no", "traceback": ["\\x1b[31mOops: no"]}
        self.send_response(self.iopub_socket, "stream", {"name": "stdout", "text": code.upper()})
        return {"status": "ok"}

IPKernelApp.launch_instance(kernel_class=Plain)
"""


@pytest.fixture(scope="module")
def executor():
    with UnsafeLocalCodeExecutor(kernel="python3", timeout=30) as opened:
        yield opened


@pytest.fixture(scope="module")
def shared(executor):
    return executor.session(uuid.uuid4().hex)


@pytest.fixture
def install(tmp_path):
    def executor_for(*argv, **spec):
        folder = tmp_path / "kernels" / "own"
        folder.mkdir(parents=True)
        (folder / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "Own", "language": "", **spec}))
        return UnsafeLocalCodeExecutor(kernel="own", env={"JUPYTER_PATH": str(tmp_path)}, timeout=30)

    return executor_for


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("print('a'); display('b'); print('c'); 4", "a\n'b'\nc\n4"),
        ("import os; _ = os.write(1, '春'.encode() * 3000); print('!')", "春" * 3000 + "!"),
        ("print('a' + chr(0xD83D) + 'b')", "a?b"),
        ("import asyncio; await asyncio.sleep(0, 7)", "7"),
        ("import asyncio; asyncio.run(asyncio.sleep(0, 8))", "8"),
        ("type(get_ipython()).__module__, get_ipython().history_manager.enabled", "('ipykernel.zmqshell', False)"),
    ],
    ids=["order", "descriptor", "surrogate", "await", "asyncio.run", "stock"],
)
def test_output(shared, code, output):
    result = shared.run(code)
    assert (result.output.strip(), result.errors) == (output, "")


def test_no_flushed_line_is_dropped(shared):
    assert shared.run("for i in range(3000): print(i, flush=True)").stdout.split() == list(map(str, range(3000)))


def test_an_earlier_cells_task_prints_in_the_background(shared):
    shared.run("import asyncio\ngo = asyncio.Event()\nasync def late(): await go.wait(); print('late', flush=True)")
    shared.run("task = asyncio.create_task(late())")
    result = shared.run("go.set(); await task; print('mine')")
    assert (result.output, result.background_output) == ("mine\n", "late\n")


def test_help_is_shown(shared):
    assert "number of items" in shared.run("len?").output


def test_a_traceback_is_short(shared):
    errors = shared.run("import pandas as pd\npd.DataFrame()['k']").errors
    assert "line 2" in errors and "KeyError" in errors and len(errors) < 500


@pytest.mark.parametrize(
    ("code", "exit_code"),
    [("exit()", 0), ("import sys; sys.exit(3)", 3), ("!exit 4", 4), ("input()", 1), ("%nothing", 1), ("1 +", 1)],
)
def test_exit_codes(shared, code, exit_code):
    shared.run("kept = 5")
    assert shared.run(code).exit_code == exit_code
    assert shared.get_variable("kept") == 5


def test_variables_cross_both_ways(shared):
    frame = pd.DataFrame({"kind": pd.Categorical(["é", "'\n"])})
    shared.set_variable("frame", frame)
    shared.run("twin = frame.copy()")
    pd.testing.assert_frame_equal(shared.get_variable("twin"), frame)
    assert {"frame", "twin"} <= {each.name for each in shared.variables()}


def test_env_lasts_one_call(shared):
    code = "import os; print(os.environ.get('QUOTED'))"
    assert shared.run(code, env={"QUOTED": "'\""}).output == "'\"\n"
    assert shared.run(code).output == "None\n"


@pytest.mark.parametrize("ending", ["plt.show()", "plt.gcf()", "plt.savefig('c.png', dpi=50); plt.show()", "pass"])
def test_one_image_for_a_chart(shared, ending):
    assert len(shared.run(f"import matplotlib.pyplot as plt; plt.plot([1, 2]); {ending}").images) == 1


@pytest.mark.parametrize(
    "wait", ["while True: pass", "await asyncio.sleep(60)", "asyncio.run(asyncio.sleep(60))", "os.system('sleep 60')"]
)
@pytest.mark.parametrize("timeout", [0.001, 0.3])
def test_a_timeout_keeps_the_state(shared, wait, timeout):
    shared.run("import asyncio, os; kept = 5")
    result = shared.run(f"{wait}\nkept = 6", timeout=timeout)
    assert (result.status, result.state, shared.get_variable("kept")) == ("timeout", "kept", 5)


@pytest.mark.parametrize(
    ("ending", "exit_code"),
    [("os.kill(os.getpid(), 15)", 143), ("os._exit(7)", 7), ("signal.signal(2, signal.SIG_IGN); time.sleep(60)", 124)],
)
def test_a_kernel_takes_its_children_with_it(session, tmp_path, ending, exit_code):
    os.mkfifo(tmp_path / "held")
    with open(os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        session.set_variable("path", str(tmp_path / "held"))
        session.run("import os, signal, subprocess, time; held = open(path, 'w')")
        session.run("child = subprocess.Popen(['sh', '-c', 'trap \"\" INT; sleep 60'], stdout=held)")
        result = session.run(f"os.write(1, b'so far'); {ending}", timeout=1)
        assert (result.exit_code, result.state, result.stdout) == (exit_code, "lost", "so far")
        assert select.select([reader], [], [], 20)[0] and reader.read() == b""
    assert session.run("1 + 1").output.strip() == "2"


def test_no_files_are_left_to_leak(shared):
    code = "import os; os.path.exists(os.path.dirname(get_ipython().kernel.parent.connection_file))"
    assert shared.run(code).output.strip() == "False"


def test_a_kernel_of_another_language(install):
    with install("python", "-c", PLAIN_KERNEL, "-f", "{connection_file}", interrupt_mode="message") as executor:
        session = executor.session("s")
        assert session.run("abc").output == "ABC"
        assert session.run("fail").error.traceback == "Oops: no"
        stopped = session.run("wait", timeout=0.2)
        assert (stopped.status, stopped.state) == ("timeout", "kept")
        with pytest.raises(VariableError, match="does not support"):
            session.set_variable("x", 1)


def test_an_unknown_name_lists_the_installed_kernels():
    with UnsafeLocalCodeExecutor(kernel="absent") as executor, pytest.raises(KernelStartError, match="python3"):
        executor.session("s").run("1")


@pytest.mark.parametrize(
    ("argv", "cause"), [(["sh", "-c", "echo no licence >&2; exit 3"], "no licence"), (["/no/such/kernel"], "/no/such")]
)
def test_a_failed_start_names_its_cause(install, argv, cause):
    with install(*argv) as executor, pytest.raises(KernelStartError, match=cause):
        executor.session("s").run("1")


def test_completion_and_inspection(shared):
    def query(request):
        return shared._handle.submit(lambda core: core.runtime.query(request)).result()

    shared.run("unusual_name = 1")
    completed = query(Complete("1 + unusual_", 12))
    assert (completed.matches, completed.start) == (["unusual_name"], 4)
    assert "number of items" in query(Inspect("len", 3, 0)).text
    assert query(Inspect("undefined", 9, 0)).missing
