"""Random sessions, against plain Python that runs their whole history from the start."""

import contextlib
import os
import random
import uuid
from pathlib import Path

import numpy as np
import pytest

from kernelexec import RerunError

pytestmark = pytest.mark.executors("namespaces")

SESSIONS = int(os.environ.get("KERNELEXEC_TEST_SESSIONS", "12"))
KINDS = {"n": "nmk", "a": "abc", "x": "xyz", "d": "de", "f": "fg", "i": "ij", "o": "op", "t": "tu"}
"""These are the names of numbers, lists, arrays, dicts, functions, iterators, objects and tables."""
FIRST = [
    "import random, os, numpy as np, pandas as pd",
    "random.seed(1); np.random.seed(2)",
    "n = 1; m = 2; k = 3",
    "a = [1]; b = [2]; c = list(range(20000))",
    "x = np.arange(6); y = np.zeros(6, int); z = np.arange(300000)",
    "d = {'v': [0]}; e = {'v': [5]}",
    "def f(): return n\ng = lambda: len(a)",
    "i = iter(range(99)); j = iter(range(5, 99))",
    "class Box:\n    def __init__(self, v): self.v = v\n    def add(self, q): self.v.append(q + k)",
    "o, p = Box([]), Box([1])",
    "t = pd.DataFrame({'v': [1, 2, 3]}); u = t * 2",
    "open('one', 'w').write('1'); open('two', 'w').write('2')",
]
STATEMENTS = [
    *("{n} = {N}", "{n} = {n} + {N}", "{n} += {n}", "{n} = sum({a}) % 97", "{n} = int({x}.sum() % 97)", "del {n}"),
    *("{a} = [{n}, {N}]", "{a} = {a}", "{a} = list({a})", "{a}.append({n})", "{a} += [{N}]", "{a}[0] = {n}"),
    *("{a} = {d}['v']", "{d} = {{'v': {a}}}", "{d}['v'].append({N})", "{d}.get('v')[0] += 1", "{d}['w'] = {n}"),
    *(
        "{n} = len({d}['v']) + {d}.get('w', 0)",
        "{d} = dict({d})",
        "{a}, {a} = {a}, {a}",
        "_t = {a}; _t[0] = {N}; del _t",
    ),
    *("{x} = {x}[:5]", "{x} = {x}[::-1]", "{x} = {x}.copy()", "{x}[1] = {n}", "{x} += {N}", "{x} = {x} + {n}"),
    *("def {f}(): return {n} + {N}", "def {f}():\n    {a}.append({N}); return 0", "{n} = {f}()", "{f} = {f}"),
    *("def {f}():\n    global m\n    m = {N}; return 1", "def {f}(seen=[]):\n    seen.append(1); return len(seen)"),
    *("{i} = iter(range({n}, 999))", "{i} = (q * {n} for q in range(99))", "{i} = {i}", "{n} = next({i})"),
    *("{o} = Box({a})", "{o}.add({n})", "{o} = {o}", "{n} = sum({o}.v) % 97", "{o}.v = {a}"),
    *("{t} = {t}", "{t} = {t}.copy()", "{t}['v'] += {n}", "{t}.loc[0, 'v'] = {N}", "{n} = int({t}.v.sum() % 97)"),
    *("{n} = len({t}.query('v > @{n}'))", "{t} = {t}.assign(w={n})", "{t}.sort_values('v', inplace=True)"),
    *("{n} = random.randrange(99)", "random.seed({N})", "{n} = int(np.random.randint(99))", "random.shuffle({a})"),
    *("open('{F}', 'w').write(str({n}))", "open('{F}', 'a').write('1')", "{n} = int(open('{F}').read()) % 97"),
    *("{n} = int(open('input').read())", "os.replace('{F}', '{F}')", "open('input', 'a').write('0')"),
    *("if {n} % 2:\n    {n} = {N}", "for {n} in range({n} % 3):\n    {a}.append({N})", "1 / 0", "1 / ({n} % 2)"),
]
SHOW = """
def _next(v):
    try: return next(v, None)
    except NameError: return None
def _show(v):
    if isinstance(v, pd.DataFrame): return v.to_json()
    if isinstance(v, np.ndarray): return (len(v), v[:9].tolist(), v[-9:].tolist(), int(v.sum()))
    if isinstance(v, list): return (len(v), v[:9], v[-9:], sum(v))
    if isinstance(v, dict): return {key: _show(each) for key, each in v.items()}
    return _show(v.v) if hasattr(v, 'add') else v
"""
SHOWN = "nmkabcxyzdeoptu"
FILES = ("one", "two", "input")
# Changing each value afterwards shows which of them are one object.
AFTERWARDS = (
    "".join(f"{name}.append({number}); " for number, name in enumerate("abc")) + "x[0] += 1; y[0] += 10; d['z'] = 1"
)
STATE = (
    f"{AFTERWARDS}{SHOW}\n_state = repr([{{name: _show(globals().get(name)) for name in {SHOWN!r}}},"
    f" [os.path.exists(name) and open(name).read() for name in {FILES!r}], _next(i), _next(j), random.random()])"
)


class Names(dict):
    def __init__(self, chance):
        self.chance = chance

    def __missing__(self, kind):
        return self.chance.choice({"N": range(9), "F": FILES[:2], **KINDS}[kind])


def random_cell(chance):
    return "\n".join(
        each.format_map(Names(chance)) for each in chance.choices(STATEMENTS, k=chance.choice([1, 1, 2, 3]))
    )


def in_plain_python(folder, files, cells, ending):
    """Returns the namespace after some cells, and the numbers of those that failed."""
    folder = folder / uuid.uuid4().hex
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    namespace, failed, states = {"__name__": "__main__"}, set(), (random.getstate(), np.random.get_state())
    with contextlib.chdir(folder):
        for number, code in cells.items():
            try:
                exec(code, namespace)
            except Exception:
                failed.add(number)
        exec(f"import numpy as np, pandas as pd\n{ending}", namespace)
    random.setstate(states[0])
    np.random.set_state(states[1])
    return namespace, failed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(SESSIONS))
def test_scripts_and_reruns_agree_with_plain_python(session, tmp_path: Path, seed):
    chance, cells, upload = random.Random(seed), {}, b"4"
    session.write_file("input", upload)
    for code in [*FIRST, *(random_cell(chance) for _ in range(16))]:
        number = session.run(code).execution_count
        if code not in FIRST and chance.random() < 0.1:
            session.undo()
        else:
            cells[number] = code
    for _ in range(3):
        story = "\n".join(f"# {number}\n{code}" for number, code in cells.items())
        expected, failed = in_plain_python(tmp_path, {"input": upload}, cells, SHOW)
        for name in expected.keys() & set(SHOWN):
            script = session.script(variable=name)
            inputs = {path: session.read_file(path) for path in script.inputs}
            made, problems = in_plain_python(tmp_path, inputs, {0: script.code}, SHOW)
            assert not problems, f"{story}\n\n{script.code}"
            assert made["_show"](made[name]) == expected["_show"](expected[name]), f"{story}\n\n{script.code}"

        edits = {chance.choice(list(cells)[len(FIRST) :]): random_cell(chance) for _ in range(chance.randrange(3))}
        is_replaced = not edits or chance.random() < 0.3
        if is_replaced:
            session.write_file("input", upload := b"%d" % chance.randrange(10, 99))
        before = state_of(session)
        if in_plain_python(tmp_path, {"input": upload}, cells | edits, "")[1] - (failed - edits.keys()):
            with pytest.raises(RerunError):
                session.rerun(edits)
            assert state_of(session) == before, f"{story}\n\n{edits}"
            if is_replaced:
                return
            continue
        if session.rerun(edits) and chance.random() < 0.2:
            session.undo()
            assert state_of(session) == before, f"{story}\n\n{edits}"
            session.rerun(edits)
        cells |= edits
        state = in_plain_python(tmp_path, {"input": upload}, cells, STATE)[0]["_state"]
        assert state_of(session) == state, f"{story}\n\n{edits} {is_replaced}"


def state_of(session):
    result = session.run(f"{STATE}\nprint(_state); 1 / 0", atomic=True)
    assert result.error.name == "ZeroDivisionError"
    return result.output.strip()
