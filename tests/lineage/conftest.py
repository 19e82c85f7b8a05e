import subprocess
import sys

import pytest


@pytest.fixture
def alone(tmp_path_factory):
    """Runs a script with plain Python in a folder that has only its inputs. Returns its output and the folder."""

    def run(session, script, ending=""):
        folder = tmp_path_factory.mktemp("alone")
        for path in script.inputs:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(session.read_file(path))
        (folder / "script.py").write_text(f"{script.code}\n{ending}\n")
        assert "kernelexec" not in script.code and "get_ipython" not in script.code
        done = subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, f"{done.stderr}\n{script.code}"
        return done.stdout.strip(), folder

    return run
