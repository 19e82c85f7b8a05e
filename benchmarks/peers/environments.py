"""A virtual environment for each peer, made with uv and kept in the user's cache folder."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

# At this environment's versions, so that only the engine differs.
SHARED = ("ipykernel", "ipython", "jupyter-client", "matplotlib", "numpy", "pandas", "psutil", "pyarrow", "pyzmq")


def python_with(*requirements: str) -> str:
    pinned = [*requirements, *(f"{name}=={version(name)}" for name in SHARED)]
    key = hashlib.sha256(repr((sys.base_prefix, sys.version, pinned)).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelexec-benchmarks" / key
    python, finished = str(folder / "bin" / "python"), folder / "finished"
    if not finished.exists():
        if not (uv := os.environ.get("UV") or shutil.which("uv")):
            raise RuntimeError("The peers are installed with uv, which is not on PATH.")
        print(f"Installing {', '.join(requirements)} in {folder}", file=sys.stderr)
        subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, folder], check=True)
        subprocess.run([uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *pinned], check=True)
        finished.touch()
    return python
