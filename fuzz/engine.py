"""One target under atheris. A broken property is recorded and the search goes on; a crash or a passed cap ends it."""

import gc
import hashlib
import random
import resource
import sys
import traceback
import warnings
from pathlib import Path
from types import FunctionType

import atheris

from fuzz import targets

MAX_INPUT_BYTES = 16 * 2**10
MAX_SECONDS_PER_INPUT = 10
MAX_RESIDENT_MB = 1024
# libFuzzer looks at memory only once a second.
_MAX_ALLOCATED_BYTES = 4 * 2**30


def run(name: str, seconds: int, folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_ALLOCATED_BYTES, _MAX_ALLOCATED_BYTES))
    warnings.simplefilter("ignore")
    target = targets.load(name)
    seeds = target.seeds()
    _instrument(target, seeds)
    corpus = folder / "corpus"
    corpus.mkdir(exist_ok=True)
    for seed in seeds:
        _keep(seed, corpus)

    places: set[tuple[object, ...]] = set()

    def check(data: bytes) -> None:
        try:
            target.check(data)
        except Exception as error:
            place = tuple((frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__))
            if place not in places:
                places.add(place)
                traceback.print_exc()
                # In libFuzzer's words, so that one pattern finds both kinds.
                print(f"Test unit written to {_keep(data, folder, 'broken-')}", flush=True)

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        chance = random.Random(seed)
        changed = target.mutate(data, chance) if target.mutate and chance.random() < 0.7 else None
        return changed if changed and len(changed) <= max_size else atheris.Mutate(data, max_size)

    flags = [
        f"-max_total_time={seconds}",
        f"-max_len={MAX_INPUT_BYTES}",
        f"-timeout={MAX_SECONDS_PER_INPUT}",
        f"-rss_limit_mb={MAX_RESIDENT_MB}",
        f"-artifact_prefix={folder}/",
    ]
    atheris.Setup([name, *flags, str(corpus)], check, custom_mutator=mutate)
    atheris.Fuzz()


def _instrument(target: targets.Target, seeds: list[bytes]) -> None:
    """Only the modules that the seeds reach. Instrumenting all that `kernelexec` imports is slow."""
    reached: set[object] = set()
    sys.setprofile(lambda frame, *_: reached.add(frame.f_globals.get("__name__")))
    for seed in seeds:
        target.check(seed)
    sys.setprofile(None)
    ours = {name for name in reached if str(name).startswith("kernelexec")}
    for each in gc.get_objects():
        if type(each) is FunctionType and each.__globals__.get("__name__") in ours and "<" not in each.__qualname__:
            atheris.instrument_func(each)


def _keep(data: bytes, folder: Path, prefix: str = "") -> Path:
    path = folder / f"{prefix}{hashlib.sha1(data).hexdigest()}"
    path.write_bytes(data)
    return path


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
