"""Runs the named groups of measurements, or all of them."""

import argparse
import compileall
import importlib
import os
import sys
import time
import traceback

from benchmarks.measuring import adopt_orphans
from benchmarks.report import machine

GROUPS = (
    "waiting",
    "whole",
    "loaded",
    "sessions",
    "peers",
    "text",
    "findings",
    "lineage",
    "capacity",
    "scaling",
    "state",
    "store",
    "branches",
    "episodes",
    "languages",
    "variables",
    "charts",
    "limits",
    "containers",
    "service",
    "backend",
    "network",
    "cluster",
    "bucket",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of: {', '.join(GROUPS)}")
groups = parser.parse_args().groups or GROUPS
if unknown := set(groups) - set(GROUPS):
    parser.error(f"unknown group {', '.join(sorted(unknown))}; choose from {', '.join(GROUPS)}")
if "peers" in groups:
    groups = [group for group in groups if group != "sessions"]  # It measures those too, in the same rounds.

# Installed packages have bytecode, and an editable install should not be timed without it.
for package in ("kernelexec", "kernelexec_kernel"):
    compileall.compile_dir(os.path.dirname(importlib.import_module(package).__file__ or ""), quiet=1)

adopt_orphans()
print(machine())
failed = []
for group in groups:
    began = time.monotonic()
    try:
        importlib.import_module(f"benchmarks.{group}").main()
    except Exception:
        traceback.print_exc()
        failed.append(group)
    print(f"[{group}: {time.monotonic() - began:.0f} s]", file=sys.stderr)
if failed:
    sys.exit(f"Failed: {', '.join(failed)}")
