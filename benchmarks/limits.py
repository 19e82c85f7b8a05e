"""How far code that takes memory or disk as fast as it can gets past its limit."""

import statistics

from benchmarks.measuring import expect
from kernelexec import BuiltInCodeExecutor

LIMIT = 256
RUNS = 10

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


def main() -> None:
    with BuiltInCodeExecutor(max_memory=LIMIT, max_disk=LIMIT) as executor:
        executor.manager.warm_up()
        print(f"\n| Overshoot of a {LIMIT} MB limit, {RUNS} runs | Median (MB) | Worst (MB) |\n|---|---|---|")
        for option, (error, code) in HOGS.items():
            figures = [overshoot(executor, error, code) for _ in range(RUNS)]
            print(f"| `{option}` | {statistics.median(figures):.0f} | {max(figures)} |", flush=True)
