"""Which random numbers and hashes a session shares with its forks, and with its later self."""

import uuid

import pytest

from kernelexec import BuiltInCodeExecutor
from support import printed, run_ok

MAKE = """
import copy, pickle, random, numpy as np
class Holder: pass
held = Holder()
held.python, held.numpy, held.legacy = random.Random({0}), np.random.default_rng({0}), np.random.RandomState({0})
child = held.numpy.spawn(1)[0]
random.seed({0}); np.random.seed({0})
"""
DRAW = """print(
    random.random(), np.random.rand(), held.python.random(), held.numpy.random(), held.legacy.rand(), child.random(),
    held.numpy.spawn(1)[0].random(),
)"""


@pytest.fixture(scope="module", params=["branches", "loaded", "woken"])
def fork_twice(request, tmp_path_factory):
    """Runs code in a new session, and returns that session and two forks of it."""
    options = {"branches": {}, "loaded": {"undo_depth": 0}, "woken": {"state_dir": tmp_path_factory.mktemp("state")}}

    def fork_twice(code, **how):
        session = executor.session(uuid.uuid4().hex)
        run_ok(session, code)
        if request.param == "woken":
            session.hibernate()
        forks = session.fork_many([uuid.uuid4().hex for _ in range(2)], **how)
        if request.param == "woken":
            forks[0].hibernate()
        return [session, *forks]

    with BuiltInCodeExecutor(**options[request.param]) as executor:
        yield fork_twice


def different_draws(sessions, code=DRAW):
    """How many different numbers each generator gives."""
    return [len(set(draws)) for draws in zip(*(printed(each, code).split() for each in sessions), strict=True)]


def test_forks_draw_differently_where_no_cell_set_a_seed(fork_twice):
    assert different_draws(fork_twice(MAKE.format(""))) == [3] * 7


def test_forks_draw_alike_from_a_seed(fork_twice):
    assert different_draws(fork_twice(MAKE.format(2**31))) == [1] * 7


def test_a_generator_that_jumped_from_a_seed_is_seeded(fork_twice):
    sessions = fork_twice("import numpy as np; rng = np.random.Generator(np.random.PCG64(1).jumped())")
    assert different_draws(sessions, "print(rng.random())") == [1]


def test_reseed_parts_the_global_generators_and_the_variables_from_their_seeds(fork_twice):
    assert different_draws(fork_twice(MAKE.format(1), reseed=True)) == [3, 3, 1, 1, 1, 3, 1]


def test_a_seed_that_was_taken_back_does_not_count(fork_twice):
    code = MAKE.format("") + (
        "before = random.getstate(), np.random.get_state(); random.seed(1); np.random.seed(1)\n"
        "random.setstate(before[0]); np.random.set_state(before[1])\n"
        "held.python.seed(1); held.legacy.seed(1); twin = copy.deepcopy(child)"
    )
    sessions = fork_twice(code)
    assert printed(sessions[1], "twin.random() == child.random()") == "True"
    assert different_draws(sessions) == [3, 3, 1, 3, 1, 3, 3]


def test_a_cells_own_pickles_need_nothing_of_the_kernel(session):
    code = "b'kernelexec' in pickle.dumps([vars(held), random.seed, np.random.seed, np.random.get_state])"
    assert printed(session, MAKE.format("") + code) == "False"
