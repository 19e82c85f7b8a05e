"""What the checks behind findings add to operations on ten million rows, and how often analyses have a finding."""

import json
import tempfile
from pathlib import Path

from benchmarks.analyses import ANALYSES, write_data
from benchmarks.measuring import expect
from benchmarks.report import Figures, print_table
from kernelexec import BuiltInCodeExecutor

DATA = """
import json, time, numpy as np, pandas as pd
keys = np.random.default_rng(0).integers(0, 1000, 10_000_000)
text = lambda values: pd.Series(values).take(keys).reset_index(drop=True)
table = pd.DataFrame({'key': keys, 'value': 1.0, 'name': text([str(n) for n in range(1000)])})
table['day'] = text(pd.date_range('2020', periods=1000).strftime('%m/%d/%Y'))
lookup = pd.DataFrame({'key': np.arange(1000)[::-1], 'rate': 0.5})
rates = dict(zip(lookup.key, lookup.rate))

def seconds(code, filename):
    began = time.process_time()
    eval(compile(code, filename, 'eval'))
    return time.process_time() - began

def measure(code):  # Only code from a cell is checked.
    rounds = [(seconds(code, '<library>'), seconds(code, '<cell 0>')) for _ in range(5)]
    print(json.dumps([min(each) for each in zip(*rounds)]))
"""
OPERATIONS = {
    "to_numeric": "pd.to_numeric(table.name, errors='coerce')",
    "to_datetime": "pd.to_datetime(table.day, errors='coerce')",
    "map": "table.key.map(rates)",
    "cut": "pd.cut(table.key, [-1, 10, 100, 1000])",
    "left join": "table.merge(lookup, how='left')",
    "inner join": "table.merge(lookup)",
    "groupby": "table.groupby('name').value.sum()",
}


def main() -> None:
    columns: dict[str, Figures] = {"unchecked, ms": {}, "checked, ms": {}}
    with BuiltInCodeExecutor(max_memory=4096, timeout=600) as executor, tempfile.TemporaryDirectory() as folder:
        with executor.session("large") as session:
            expect(session.run(DATA).errors, "")
            for name, code in OPERATIONS.items():
                times = json.loads(session.run(f"measure({code!r})").stdout)
                for column, seconds in zip(columns.values(), times, strict=True):
                    column[name] = seconds * 1000
        print_table("CPU time", columns)
        write_data(Path(folder))
        counts: dict[str, Figures] = {"cells": {}, "with a finding": {}}
        for name, cells in ANALYSES.items():
            with executor.session(name) as session:
                for path in Path(folder).iterdir():
                    session.write_file(path.name, path.read_bytes())
                results = [session.run(cell) for cell in cells]
            expect([result.errors for result in results if result.status != "ok"], [])
            counts["cells"][name] = len(cells)
            counts["with a finding"][name] = sum(bool(result.findings) for result in results)
        print_table("Analyses", counts)
