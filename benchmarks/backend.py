"""What a chat backend uses: a call beside a session that spins every core, a command, and a large file."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.measuring import expect, in_turns, milliseconds, settle
from benchmarks.report import print_table
from benchmarks.service import serving
from kernelexec import BuiltInCodeExecutor, RemoteCodeExecutor
from kernelexec.platforms.linux import fairness

WORK = "sum(range(10**7))"
FILE_BYTES = 2 * 2**30


def main() -> None:
    ways: dict[str, contextlib.AbstractContextManager[object]] = {
        "left alone": mock.patch.object(fairness.ProcessorShare, "look"),
        "priorities": mock.patch.object(fairness, "_delegated_group", lambda: None),
    }
    if fairness._delegated_group():
        ways["control group"] = contextlib.nullcontext()
    columns = {"no neighbour": _beside(0)}
    for name, way in ways.items():
        with way:
            columns[name] = _beside(16 * (os.cpu_count() or 1))
    print_table("A busy neighbour", columns)
    print("In the root control group, Linux's autogroups may make even the second column fair. Run this in another.")
    _commands_and_files()


def _beside(spinners: int) -> dict[str, float]:
    with BuiltInCodeExecutor() as executor:
        executor.manager.warm_up()
        session = executor.session("quiet")
        session.run("1")
        settle()
        executor.session("busy").spawn(f"for i in $(seq {spinners}); do while :; do :; done & done; wait", timeout=120)
        time.sleep(2)
        calls = {"A small call (ms)": "1 + 1", "A busy cell (ms)": WORK}
        return in_turns(
            {
                name: functools.partial(milliseconds, functools.partial(session.run, code))
                for name, code in calls.items()
            },
            rounds=7,
            pause=0.1,
        )


def _commands_and_files() -> None:
    with tempfile.TemporaryDirectory() as folder, BuiltInCodeExecutor() as local, serving() as (port, token, pid):
        source, target = Path(folder, "source"), Path(folder, "target")
        with source.open("wb") as file:
            file.writelines([os.urandom(2**20)] * (FILE_BYTES >> 20))
        small, up, down = "A command that does nothing (ms)", "2 GB in (ms)", "2 GB out (ms)"
        copying = milliseconds(lambda: shutil.copyfile(source, target))
        columns = {"subprocess, or a copy": {up: copying, down: copying}}
        columns["subprocess, or a copy"] |= in_turns(
            {small: lambda: milliseconds(lambda: subprocess.run(["bash", "-c", ":"]))}, 20
        )
        with RemoteCodeExecutor(f"http://127.0.0.1:{port}", token) as remote:
            for name, executor in (("built-in", local), ("through a server", remote)):
                executor.manager.warm_up()
                target.unlink()
                with executor.session("files") as session:
                    command = functools.partial(milliseconds, functools.partial(session.command, ":"))
                    columns[name] = in_turns({small: command}, 20, pause=0.1)
                    columns[name][up] = milliseconds(functools.partial(session.write_file, "big", source))
                    columns[name][down] = milliseconds(functools.partial(session.download_file, "big", target))
                    expect(target.stat().st_size, FILE_BYTES)
        print_table("Commands and files", columns)
        for name, process in (("client", os.getpid()), ("server", pid)):
            peak = next(line for line in Path(f"/proc/{process}/status").read_text().splitlines() if "VmHWM" in line)
            print(f"The {name}'s peak memory: {int(peak.split()[1]) >> 10} MB")
