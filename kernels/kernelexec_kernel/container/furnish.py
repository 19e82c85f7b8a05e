"""Installs the kernel's dependencies, in the container that becomes a derived image."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys


def main(order_path: str) -> None:
    # From a file, since a container's own environment is saved in the image and pip's settings may hold a password.
    with open(order_path, "rb") as file:
        order = json.load(file)
    env = {**os.environ, **order["env"], "PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    if importlib.util.find_spec("pip") is None and subprocess.call([sys.executable, "-m", "ensurepip"], env=env):
        sys.exit("The image has no pip.")
    flags = ["--only-binary=:all:", "--no-cache-dir", "--no-input", "--disable-pip-version-check", "--progress-bar=off"]
    if failure := subprocess.call([sys.executable, "-u", "-m", "pip", "install", *flags, *order["packages"]], env=env):
        sys.exit(failure)
    # Official images come without bytecode for the standard library, and a session's root is read-only.
    library = os.path.dirname(os.__file__)
    subprocess.call([sys.executable, "-m", "compileall", "-qq", "-x", "/(site-packages|tests?)/", library])
