"""The zip's `__main__`. Moves the package out of the workspace and imports it, leaving `sys.path` as it was."""

import importlib.util
import os
import sys
import tempfile
import zipfile


def load(archive: str) -> None:
    name = os.path.splitext(os.path.basename(archive))[0]
    folder = tempfile.mkdtemp(prefix=name)
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(folder)
    os.remove(archive)
    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, name, "__init__.py"))
    assert spec is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)


if __name__ == "__main__":
    load(os.path.dirname(__file__))
