"""`python -m soak --seed N`"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

from soak import disk
from soak.run import Settings, soak
from soak.violation import Violation

_DISK_MEGABYTES = 768


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m soak", description="Mixed calls under injected faults.")
    parser.add_argument("--seed", type=int, required=True, help="decides every call and every fault")
    parser.add_argument("--calls", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--sessions", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=15, help="fail if it takes longer; default: %(default)s")
    parser.add_argument(
        "--slack", type=float, default=2, help="seconds added to each deadline for scheduling; default: %(default)s"
    )
    settings = Settings(**vars(parser.parse_args()))
    if min(settings.calls, settings.sessions, settings.minutes) <= 0 or settings.slack < 0:
        parser.error("--calls, --sessions and --minutes must be above 0, and --slack may not be below it")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="soak-") as root, disk.mounted(Path(root), _DISK_MEGABYTES) as small_disk:
        try:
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
