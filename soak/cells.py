"""The code of each cell.

A language's whole state is its mark: the number of the last call that set it, or 0. Every cell sets the mark and then
prints `<NUMBER was OLD>`. So each result shows the state that its cell found, and each line shows whose output it is.
"""

from string import Template

from soak.plan import Body, Call

MAX_MEMORY, MAX_DISK, MAX_OUTPUT = 256, 16, 20_000
CELLS_FILES = {"text": "from-cells.txt", "mapped": "mapped.txt", "database": "marks.db"}
HOSTS_FILE = "from-host.txt"
FLOOD_LINES = 300_000

_MARK = {
    "python": "was, mark = globals().get('mark', 0), @n\nprint(f'<@n was {was}>')",
    "javascript": "var was = typeof mark == 'undefined' ? 0 : mark, mark = @n\nconsole.log(`<@n was ${was}>`);",
    "typescript": (
        "var was: number = typeof mark == 'undefined' ? 0 : mark, mark: number = @n\nconsole.log(`<@n was ${was}>`);"
    ),
    "bash": 'was=${mark:-0} mark=@n\necho "<@n was $was>"',
    "sql": (
        "CREATE TABLE IF NOT EXISTS marks (n BIGINT); INSERT INTO marks VALUES (@n);\n"
        "SELECT '<' || '@n was ' || coalesce((FROM marks ORDER BY n DESC LIMIT 1 OFFSET 1), 0) || '>' AS found;"
    ),
}
_WRITE = {
    "python": "with open('@file', 'w') as file:\n    file.write('@n')\ndel file",
    "javascript": "require('fs').writeFileSync('@file', '@n');",
    "bash": "printf @n > @file || exit 1",
}
# The mapping and the connection stay open from cell to cell, and now and then are closed.
_WRITE_IN_PYTHON = {
    "mapped": """import numpy, os
if 'mapped' not in globals():
    mapped = numpy.memmap('@file', 'u1', 'r+' if os.path.exists('@file') else 'w+', shape=8)
mapped[:] = list(b'%08d' % @n)
if @n % 4 == 0: del mapped""",
    "database": """import sqlite3
if 'database' not in globals():
    database = sqlite3.connect('@file', isolation_level=None)
database.executescript('pragma journal_mode = wal; create table if not exists t (n); insert into t values (@n)').close()
if @n % 4 == 0: globals().pop('database').close()""",
}
# Those that take memory or disk stop at twice the limit, so that a limit which fails does no harm.
_BODIES: dict[str, dict[Body, str]] = {
    "python": {
        "plain": "import sys\nprint('<@n aside>', file=sys.stderr)",
        "error": "raise ValueError('<@n failed>')",
        "chart": "import matplotlib.pyplot as plt\nplt.figure(figsize=(2, 2)); plt.bar([1, 2], [3, @n]); plt.show()",
        "flood": "print('<@n flood>\\n' * @lines + '<@n end>')",
        "late": "import threading\nthreading.Timer(0.05, print, ['<@n late>\\n'], {'end': ''}).start()",
        "hang": "import time\ntime.sleep(600)",
        "stubborn": "import signal, time\nsignal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
        "time.sleep(600)",
        "crash": "import ctypes\nctypes.string_at(0)",
        "hog": "import time\n(lambda held: time.sleep(600))([b'x' * 2**20 for _ in range(2 * @memory)])",
        "fill": "import pathlib, time\npathlib.Path('ballast').write_bytes(bytes(2 * @disk << 20))\ntime.sleep(600)",
    },
    "javascript": {
        "plain": "console.error('<@n aside>')",
        "error": "throw new Error('<@n failed>')",
        "flood": "console.log('<@n flood>\\n'.repeat(@lines) + '<@n end>')",
        "hang": "while (true) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20)",
        "crash": "process.kill(process.pid, 'SIGKILL')",
        "hog": "await (async held => { await new Promise(done => setTimeout(done, 6e5)); held.pop() })"
        "(Array.from({length: 2 * @memory}, () => Buffer.alloc(2 ** 20, 1)))",
    },
    "bash": {
        "plain": "echo '<@n aside>' >&2",
        "error": "echo '<@n failed>' >&2; false",
        "flood": "yes '<@n flood>' | head -n @lines; echo '<@n end>'",
        "late": "(sleep 0.05; echo '<@n late>') &",
        "hang": "sleep 600",
        "crash": "kill -9 $$",
        "fill": "head -c $((2 * @disk))M /dev/zero > $TMPDIR/ballast && sleep 600",
    },
    "sql": {
        "plain": "",
        "error": "SELECT error('<@n failed>');",
        "hang": "SELECT max(hash(range)) FROM range(1_000_000_000_000);",
    },
}


class _Code(Template):
    delimiter = "@"


def mark_of(call: Call) -> str:
    """Returns the name of the mark. SQL's has its own, or Python would read that table when it has no such variable."""
    return "marks" if call.family == "sql" else "mark"


def source(call: Call) -> str:
    if call.body == "exit":
        return "__import__('os')._exit(1)"
    write = _WRITE_IN_PYTHON.get(call.writes) or _WRITE[call.family] if call.writes else ""
    parts = [_MARK[call.language], write, _BODIES[call.family][call.body]]
    return _Code("\n".join(parts)).substitute(
        n=call.number, file=CELLS_FILES.get(call.writes or ""), lines=FLOOD_LINES, memory=MAX_MEMORY, disk=MAX_DISK
    )
