from pathlib import Path

import pytest

KERNELSPECS = Path(__file__).parents[2] / "kernels" / "kernelspecs"


@pytest.fixture
def kernelspec(tmp_path_factory, monkeypatch):
    """Makes this tree's kernelspec the one that Jupyter finds."""
    data = tmp_path_factory.mktemp("jupyter")
    (data / "kernels").symlink_to(KERNELSPECS)
    monkeypatch.setenv("JUPYTER_PATH", str(data))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(data / "runtime"))
    return "kernelexec"


@pytest.fixture
def start_loop():
    """Starts a cell that never ends, and returns once it is running."""

    def start(client):
        sent = client.execute("import time\nprint('running', flush=True)\nwhile True: time.sleep(0.01)")
        while "running" not in client.get_iopub_msg(timeout=60)["content"].get("text", ""):
            pass
        return sent

    return start
