"""Keeps the targets in step with the decoders. Needs no atheris."""

import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from fuzz import targets


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", targets.NAMES)
def test_seeds_are_accepted_and_their_neighbours_keep_the_properties(name):
    target, chance = targets.load(name), Random(0)
    seeds = target.seeds()
    assert seeds and [seed for seed in seeds if not target.check(seed)] == []
    for seed in seeds:
        target.check(seed[: len(seed) // 2])
    if target.mutate:
        changed = set(filter(None, (target.mutate(seed, chance) for seed in chance.choices(seeds, k=40)))) - set(seeds)
        assert len(changed) > 10
        for data in changed:
            target.check(data)


def test_an_unknown_target_is_named():
    command = [sys.executable, "-m", "fuzz", "wires"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 2 and "no target 'wires'" in done.stderr
