import signal
import subprocess
import sys

import nbformat
import psutil
import pytest
from jupyter_client import BlockingKernelClient, KernelManager
from jupyter_client.connect import write_connection_file
from nbclient import NotebookClient

pytestmark = pytest.mark.slow


def assert_all_end(processes):
    while any(_runs(each) for each in processes):
        psutil.wait_procs(processes, timeout=0.1)


def _runs(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_nbclient_runs_a_notebook(kernelspec, tmp_path):
    cells = {
        "magic": "%time x = 6 * 7",
        "result": "x",
        "underscore": "_ + 1",
        "command": "!pwd; false",
        "display": "from IPython.display import *\nshown = display(HTML('<b>old</b>'), display_id=True)",
        "update": "shown.update(HTML('<b>new</b>'))",
        "clear": "print('gone'); clear_output(); print('kept')",
        "help": "len?",
        "await": "import asyncio\nawait asyncio.sleep(0, 'awaited')",
        "chart": "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
        "error": "1 / 0",
    }
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in cells.values()])
    NotebookClient(notebook, kernel_name=kernelspec, allow_errors=True, timeout=60).execute(cwd=str(tmp_path))
    nbformat.validate(notebook)
    outputs = {name: cell.outputs for name, cell in zip(cells, notebook.cells, strict=True)}
    assert [cell.execution_count for cell in notebook.cells] == list(range(1, len(cells) + 1))
    assert "Wall time" in "".join(each.text for each in outputs["magic"])
    values = [outputs[name][0].data["text/plain"] for name in ("result", "underscore", "await")]
    assert values == ["42", "43", "'awaited'"]
    assert [each.text for each in outputs["command"]] == [f"{tmp_path}\n"]
    assert outputs["display"][0].data["text/html"] == "<b>new</b>"
    assert "".join(each.text for each in outputs["clear"]) == "kept\n"
    assert "number of items" in outputs["help"][0].data["text/plain"]
    assert outputs["chart"][-1].data["image/png"].startswith("iVBOR")
    assert outputs["error"][0].ename == "ZeroDivisionError"
    assert "1 / 0" in "\n".join(outputs["error"][0].traceback)


@pytest.mark.parametrize("ending", ["request", "sigterm"])
def test_interrupts_and_a_clean_end(kernelspec, tmp_path_factory, monkeypatch, start_loop, ending):
    folder = tmp_path_factory.mktemp("k")
    monkeypatch.setenv("TMPDIR", str(folder))
    manager = KernelManager(kernel_name=kernelspec, transport="ipc", ip=str(folder / "s"))
    manager.connection_file = str(folder / "kernel.json")
    manager.start_kernel(cwd=str(folder))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        client.execute("kept = 1", reply=True, timeout=60)
        for interrupt in (manager.interrupt_kernel, lambda: manager.signal_kernel(signal.SIGINT)):
            start_loop(client)
            interrupt()
            assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
        assert client.execute("kept", reply=True, timeout=60)["content"]["status"] == "ok"
        start_loop(client)
        process = manager.provisioner.process
        children = psutil.Process(process.pid).children(recursive=True)
        if ending == "request":
            assert client.shutdown(reply=True, timeout=60)["content"]["status"] == "ok"
        else:
            process.terminate()
        assert process.wait(60) == 0
        assert_all_end(children)
        assert [each.name for each in folder.iterdir()] == ["kernel.json"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_kernel_ends_with_its_parent(tmp_path_factory, start_loop):
    folder = tmp_path_factory.mktemp("k")
    file, _ = write_connection_file(str(folder / "kernel.json"), ip=str(folder / "s"), transport="ipc", key=b"key")
    launch = "import subprocess, sys; subprocess.run([sys.executable, '-m', 'kernelexec.jupyter', '-f', sys.argv[1]])"
    client = BlockingKernelClient(connection_file=file)
    client.load_connection_file()
    with subprocess.Popen([sys.executable, "-c", launch, file], cwd=folder) as parent:
        try:
            client.start_channels(hb=False)
            client.get_iopub_msg(timeout=60)
            start_loop(client)
            descendants = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
            client.stop_channels()
    assert_all_end(descendants)
    assert [each.name for each in folder.iterdir()] == ["kernel.json"]


@pytest.mark.parametrize(("text", "cause"), [("{", "cannot be used"), ("{}", "has no 'key'")])
def test_a_bad_connection_file_is_explained(tmp_path, text, cause):
    (tmp_path / "kernel.json").write_text(text)
    command = [sys.executable, "-m", "kernelexec.jupyter", "-f", "kernel.json"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 1
    assert cause in ended.stderr
