"""Prints the milliseconds from importing an engine to its first result, in a process that has done nothing else."""

import sys
import time

from benchmarks.engines import ENGINES

began = time.perf_counter()
with ENGINES[sys.argv[1]]() as new_session:
    assert new_session()("1 + 1").text == "2"
    print(1000 * (time.perf_counter() - began))
