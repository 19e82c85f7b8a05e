"""How far code that takes memory or disk as fast as it can gets past its limit, and what watching costs."""

import statistics
import time

from benchmarks.measuring import expect
from kernelexec import BuiltInCodeExecutor

LIMIT = 256
RUNS = 10
IDLE_SESSIONS = 100

# Each prints a dot for every megabyte that it has taken, and gives up at eight times the limit.
_LOOP = f"for _ in range({8 * LIMIT}):\n    {{}}; os.write(1, b'.')"
HOGS = {
    "max_memory": ("OutOfMemory", "import os\nheld = []\n" + _LOOP.format("held.append(b'x' * 2**20)")),
    "max_disk": ("OutOfDisk", "import os\nfile = open('big', 'wb', 0)\n" + _LOOP.format("file.write(b'x' * 2**20)")),
}


def overshoot(executor: BuiltInCodeExecutor, error: str, code: str) -> int:
    with executor.session("hog") as session:
        result = session.run(code)
    expect(result.error and result.error.name, error)
    return len(result.stdout) - LIMIT


def idle_load(executor: BuiltInCodeExecutor) -> float:
    """The host's use of one core, in percent."""
    for number in range(IDLE_SESSIONS):
        expect(executor.session(f"idle-{number}").run("1").status, "ok")
    time.sleep(2)
    began = time.process_time()
    time.sleep(4)
    return 100 * (time.process_time() - began) / 4


def main() -> None:
    with BuiltInCodeExecutor(max_memory=LIMIT, max_disk=LIMIT) as executor:
        executor.manager.warm_up()
        print(f"\n| Overshoot of a {LIMIT} MB limit, {RUNS} runs | Median (MB) | Worst (MB) |\n|---|---|---|")
        for option, (error, code) in HOGS.items():
            figures = [overshoot(executor, error, code) for _ in range(RUNS)]
            print(f"| `{option}` | {statistics.median(figures):.0f} | {max(figures)} |", flush=True)
        print(f"\nWatching {IDLE_SESSIONS} idle sessions takes {idle_load(executor):.2f}% of a core.")
