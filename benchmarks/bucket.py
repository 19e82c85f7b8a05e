"""A bucket as the `state_dir`, beside a folder and a plain download. The S3 server is on the same machine."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
from obstore.store import S3Store

from benchmarks.calls import batch, batches_in_turns
from benchmarks.measuring import expect, in_turns, milliseconds, settle
from benchmarks.report import by_column, print_table
from benchmarks.store import STATE
from kernelexec import BuiltInCodeExecutor, Session
from soak.fleet import network, services

ROUNDS = 3
_URL = f"s3://{services.BUCKET_NAME}/benchmark"
_SECONDS_FOR_AN_UPLOAD = 6


def main() -> None:
    network.require_no_way_out()
    with (
        tempfile.TemporaryDirectory() as folder,
        services.s3_server(Path(folder, "s3"), "127.0.0.1") as s3,
        BuiltInCodeExecutor(max_memory=4096, timeout=300, state_dir=Path(folder, "state")) as local,
        BuiltInCodeExecutor(max_memory=4096, timeout=300, state_dir=_URL) as first,
        BuiltInCodeExecutor(max_memory=4096, timeout=300, state_dir=_URL) as second,
    ):
        for executor in (local, first, second):
            executor.manager.warm_up()
        print_table("A small call (ms)", _small_calls({"folder": local.session("s"), "bucket": first.session("s")}))
        expect((large := first.session("large")).run(STATE).status, "ok")
        large.hibernate()
        times = in_turns(
            {
                "plain download": partial(_download, s3, Path(folder, "plain")),
                "default": partial(_wake, second.session("large")),
            },
            ROUNDS,
        )
        print_table("1 GB of state", by_column({"wake on another host, until a cell has answered (ms)": times}))
        print_table("1 GB of state", {"default": {"sent for a small cell (MB)": _megabytes_sent(large)}})


def _small_calls(sessions: dict[str, Session]) -> dict[str, dict[str, float]]:
    def add(session: Session) -> None:
        expect(session.run("1 + 1").output, "2\n")

    for session in sessions.values():
        add(session)
    settle()
    paused = in_turns({name: partial(milliseconds, partial(add, it)) for name, it in sessions.items()}, 60, 0.1)
    hurried = batches_in_turns({name: partial(batch, partial(add, it)) for name, it in sessions.items()})
    return by_column({"after a pause": paused, "back to back": hurried})


def _download(s3: S3Store, folder: Path) -> float:
    """Fetches the same objects into files, eight at a time."""

    def fetch(path: str) -> None:
        (folder / os.path.basename(path)).write_bytes(s3.get(path).bytes())

    folder.mkdir()
    paths = [each["path"] for each in s3.list("benchmark/data").collect()]
    settle()
    with ThreadPoolExecutor(8) as pool:
        taken = milliseconds(lambda: list(pool.map(fetch, paths)))
    for path in folder.iterdir():
        path.unlink()
    folder.rmdir()
    return taken


def _wake(session: Session) -> float:
    settle()
    taken = milliseconds(lambda: expect(session.run("frame.shape").output, f"({2**24}, 8)\n"))
    session.hibernate()
    return taken


def _megabytes_sent(session: Session) -> float:
    """Counts all that crosses the loopback, which has the S3 server's own traffic too."""
    session.run("turn += 1")
    time.sleep(_SECONDS_FOR_AN_UPLOAD)
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    for _ in range(ROUNDS):
        session.run("turn += 1")
        time.sleep(_SECONDS_FOR_AN_UPLOAD)
    return (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) / ROUNDS / 2**20
