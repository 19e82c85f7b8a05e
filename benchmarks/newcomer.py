"""Prints how long a new process waits for its first analysis. No engine is imported before the clock runs."""

import sys
import time
from pathlib import Path

from benchmarks import engines
from benchmarks.chats import FIRST, UPLOAD


def main(engine: str, thinking: float) -> float:
    """With time for `thinking`, either engine can start meanwhile, and only the cells count."""
    began = time.perf_counter()

    def think() -> float:
        time.sleep(thinking)
        return time.perf_counter() if thinking else began

    if engine == engines.BASELINE:
        with engines.stock() as new_session:
            run, began = new_session(), think()
            for cell in FIRST:
                run(cell)
            return time.perf_counter() - began

    from kernelexec import CodeTool

    tool, began = CodeTool(), think()
    for cell in FIRST:
        reply = tool.run({"code": cell}, input_files={UPLOAD: Path(UPLOAD).read_bytes()} if UPLOAD in cell else None)
        if reply.is_error:
            raise RuntimeError(reply.text)
    return time.perf_counter() - began


if __name__ == "__main__":
    print(1000 * main(sys.argv[1], float(sys.argv[2])))
