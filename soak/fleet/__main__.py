"""`scripts/without-network python -m soak.fleet --seed N`"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from kernelexec import RemoteCodeExecutor
from soak.fleet import network, services
from soak.fleet.chats import Crowd, require_none_ran_twice
from soak.fleet.network import BUCKET, PATIENCE_SECONDS, PROXY
from soak.violation import Violation, require

FAULTS = ("kill", "restart", "pause", "cut off from all", "cut off from the bucket", "cut off from the proxy")
_SECONDS = (3, 14, 14)  # Within a lease, or past it.
_PREFIX = "soak"


def inflict(fault: str, server: services.Server, seconds: float) -> None:
    with contextlib.ExitStack() as lasting:
        if fault in ("kill", "restart"):
            server.kill() if fault == "kill" else server.stop()
            lasting.callback(server.start)
        elif fault == "pause":
            lasting.enter_context(server.paused())
        else:
            addresses = {"all": (BUCKET, PROXY), "bucket": (BUCKET,), "proxy": (PROXY,)}[fault.split()[-1]]
            lasting.enter_context(server.host.cut_off(*addresses))
        time.sleep(seconds)


def soak(root: Path, seed: int, calls: int, sessions: int) -> Counter[str]:
    dice, faults = random.Random(seed), list[str]()
    with contextlib.ExitStack() as stack:
        stack.enter_context(network.bridge())
        bucket = stack.enter_context(services.s3_server(root / "s3", BUCKET))
        hosts = [stack.enter_context(contextlib.closing(network.Host(number, root))) for number in (1, 2, 3)]
        servers = stack.enter_context(services.servers(hosts, f"s3://{services.BUCKET_NAME}/{_PREFIX}"))
        url = stack.enter_context(services.proxy(root / "proxy"))
        executor = stack.enter_context(RemoteCodeExecutor(url, services.TOKEN, reply_timeout=10))
        with Crowd(executor, sessions, seed) as crowd:
            crowd.wait_for_all(PATIENCE_SECONDS)
            failures = [each for chat in crowd.chats for each in chat.failures]
            require(crowd.tally.keys() == {"calls", "state kept"}, f"with no fault: {crowd.tally} {failures}")
            while crowd.tally["calls"] < calls:
                faults = faults or dice.sample(FAULTS, len(FAULTS))
                inflict(fault := faults.pop(), dice.choice(servers), dice.choice(_SECONDS))
                crowd.tally[fault] += 1
                crowd.wait_for_all(PATIENCE_SECONDS)
        crowd.tally["cells that ran"] = require_none_ran_twice(server.ledger for server in servers)
        for info in executor.manager.sessions():
            require(executor.manager.delete(info.session_id), f"{info.session_id!r} could not be deleted")
        for server in servers:
            server.stop()
            require("Traceback" not in (log := server.log.read_text()), log[log.find("Traceback") :][:3000])
        # A host that was cut off may have sent these since. The next sweep removes them.
        crowd.tally["objects left of deleted sessions"] = len(bucket.list(f"{_PREFIX}/data").collect())
        return crowd.tally


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m soak.fleet", description="Three servers, killed and cut off.")
    parser.add_argument("--seed", type=int, required=True, help="decides the faults and the pauses")
    parser.add_argument("--calls", type=int, default=10_000, help="at least this many; default: %(default)s")
    parser.add_argument("--sessions", type=int, default=24, help="default: %(default)s")
    arguments, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="fleet-") as root:
        try:
            tally = soak(Path(root), arguments.seed, arguments.calls, arguments.sessions)
        except Violation as violation:
            print(f"Seed {arguments.seed} FAILED: {violation}", file=sys.stderr)
            return 1
    for name, count in sorted(tally.items()):
        print(f"{count:7,} {name}")
    print(f"Seed {arguments.seed} passed in {time.monotonic() - began:.0f} s.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
