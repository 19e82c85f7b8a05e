"""Runs the named groups of measurements, or all of them."""

import argparse
import compileall
import importlib
import os
import platform

GROUPS = ("sessions", "state", "languages", "variables", "charts", "limits", "containers", "service")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of: {', '.join(GROUPS)}")
groups = parser.parse_args().groups or GROUPS
if unknown := set(groups) - set(GROUPS):
    parser.error(f"unknown group {', '.join(sorted(unknown))}; choose from {', '.join(GROUPS)}")

# Installed packages have bytecode, and an editable install should not be timed without it.
for package in ("kernelexec", "kernelexec_kernel"):
    compileall.compile_dir(os.path.dirname(importlib.import_module(package).__file__ or ""), quiet=1)

print(f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}")
for group in groups:
    importlib.import_module(f"benchmarks.{group}").main()
