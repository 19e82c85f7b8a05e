"""`python -m soak --seed N`"""

import argparse
import asyncio
import contextlib
import hashlib
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from soak import disk
from soak.run import Settings, soak
from soak.violation import Violation

_DISK_MEGABYTES = 768


@contextlib.contextmanager
def _busy_cores(count: int) -> Iterator[None]:
    """Uses threads, since the soak takes any process below it for a leftover. Hashing lets go of the GIL."""
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)

    for _ in range(count):
        threading.Thread(target=spin).start()
    try:
        yield
    finally:
        done.set()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m soak", description="Mixed calls under injected faults.")
    parser.add_argument("--seed", type=int, required=True, help="decides every call and every fault")
    parser.add_argument("--calls", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--sessions", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=15, help="fail if it takes longer; default: %(default)s")
    parser.add_argument(
        "--slack", type=float, default=2, help="seconds added to each deadline for scheduling; default: %(default)s"
    )
    parser.add_argument("--load", type=int, default=1, help="threads that each keep a core busy; default: %(default)s")
    parser.add_argument("--no-preload", action="store_true", help="leave out the analysis libraries, which is quicker")
    settings = Settings(**vars(parser.parse_args()))
    if min(settings.calls, settings.sessions, settings.minutes) <= 0 or min(settings.slack, settings.load) < 0:
        parser.error("--calls, --sessions and --minutes must be above 0, and --slack and --load may not be below it")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="soak-") as root, disk.mounted(Path(root), _DISK_MEGABYTES) as small_disk:
        try:
            with _busy_cores(settings.load):
                tally = asyncio.run(soak(settings, small_disk))
        except Violation as violation:
            print(f"Seed {settings.seed} FAILED: {violation}", file=sys.stderr)
            return 1
    for name, count in sorted(tally.items()):
        print(f"{count:7,} {name}")
    print(f"Seed {settings.seed} passed in {time.monotonic() - began:.0f} s.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
