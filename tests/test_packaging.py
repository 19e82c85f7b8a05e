"""What pyproject.toml declares."""

import runpy
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

DECLARED = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
EXTRAS = {name: each for name, each in DECLARED["project"]["optional-dependencies"].items() if name != "all"}


def names(requirements):
    return {Requirement(each).name for each in requirements if isinstance(each, str)}


def test_all_names_every_extra():
    requirements = DECLARED["project"]["optional-dependencies"]["all"]
    assert set().union(*(Requirement(each).extras for each in requirements)) == set(EXTRAS)


def test_the_groups_bring_every_extra_without_asking_an_index_for_our_name():
    groups = DECLARED["dependency-groups"]
    assert names(groups["extras"]) == set().union(*map(names, EXTRAS.values()))
    assert "kernelexec" not in set().union(*map(names, groups.values()))


def test_the_ready_image_has_what_a_cell_has_here():
    script = runpy.run_path(str(Path(__file__).parent.parent / "scripts/build-containerfile"))
    written = script["TARGET"].read_text()
    assert written == script["render"](), "Run scripts/build-containerfile."
    assert names(EXTRAS["analysis"]) | {"openpyxl", "ipykernel"} <= set(written.split())
