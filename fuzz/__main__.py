"""Fuzzes each target in a process of its own, one after the other."""

import argparse
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from fuzz import targets

_START_SECONDS = 300


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__, allow_abbrev=False)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(targets.NAMES)} (default: all)")
    parser.add_argument("--seconds", type=int, default=40, metavar="N", help="for each target (default: %(default)s)")
    parser.add_argument(
        "--output-dir", type=Path, default=".fuzz", metavar="DIR", help="for inputs and logs (default: %(default)s)"
    )
    parser.add_argument("--replay", type=Path, metavar="FILE", help="check only this input, against one target")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(targets.NAMES):
        parser.error(f"there is no target {min(unknown)!r}; choose from {', '.join(targets.NAMES)}")
    if arguments.seconds < 1:
        parser.error("--seconds should be 1 or more")
    if arguments.replay:
        if len(arguments.targets) != 1 or not arguments.replay.is_file():
            parser.error("--replay needs one target and an existing file")
        targets.load(arguments.targets[0]).check(arguments.replay.read_bytes())
        return 0
    if not importlib.util.find_spec("atheris"):
        parser.error("atheris is not installed. Use `uv run --group fuzz python -m fuzz`")
    passed = [_fuzz(name, arguments.seconds, arguments.output_dir) for name in arguments.targets or targets.NAMES]
    return 0 if all(passed) else 1


def _fuzz(name: str, seconds: int, output_dir: Path) -> bool:
    folder = output_dir / name
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "log"
    command = [sys.executable, "-m", "fuzz.engine", name, str(seconds), str(folder)]
    with log.open("wb") as output:
        try:
            failed = subprocess.call(command, stdout=output, stderr=output, timeout=seconds + _START_SECONDS)
        except subprocess.TimeoutExpired:
            failed = True
    said = log.read_text(errors="replace")
    findings = re.findall(r"Test unit written to (.+)", said)
    if not (failed or findings) and (runs := re.search(r"^Done (\d+) runs", said, re.MULTILINE)):
        print(f"{name}: passed {int(runs[1]):,} inputs", flush=True)
        return True
    print(f"{name}: FAILED; see {log}", flush=True)
    for path in findings:
        print(f"  python -m fuzz {name} --replay {path}", flush=True)
    return False


if __name__ == "__main__":
    sys.exit(main())
