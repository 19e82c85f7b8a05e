"""An iterator of `itertools` goes on after a save as it would have. Python 3.14 no longer pickles them."""

import io
import itertools
import operator
import pickle
import sys

import pytest

from kernelexec_kernel.workers.python.saving.pickling import Pickler
from support import printed, run_ok

pytestmark = pytest.mark.filterwarnings("ignore:.*itertools:DeprecationWarning")

MAKING = """
accumulate([1, 2, 3, 4])
accumulate([1, 2, 3], mul, initial=5)
chain('ab', '', [1, 2])
chain.from_iterable(['ab', 'cd'])
combinations('aabcd', 3)
combinations('ab', 3)
combinations_with_replacement('abc', 3)
compress('abcd', cycle([1, 0]))
count()
count(0.5, 2)
cycle('abc')
cycle('')
dropwhile(bool, [1, 0, 1, 2])
filterfalse(None, [0, 1, '', 2])
islice(count(), 2, 9, 3)
islice('abcdef', 1, None, 2)
islice('abc', 2, 1)
permutations('aabc')
permutations('abcd', 2)
permutations('a', 2)
product('ab', 'ccd', repeat=2)
product()
product('a', '')
repeat(None)
repeat('a', 3)
starmap(mul, [(1, 2), (3, 4)])
takewhile(bool, [1, 2, 0, 3])
zip_longest('a', 'abcd', 'ab', fillvalue=0)
map(itemgetter(0), groupby('aAbccd', str.lower))
chain.from_iterable(map(itemgetter(1), groupby('aaabccd')))
""".strip().splitlines()
if sys.version_info >= (3, 14):  # An earlier Python's own pickling gets these wrong.
    MAKING += ["combinations('ab', 0)", "combinations_with_replacement('', 0)", "count(2**63 - 3)"]


def saved(value):
    Pickler(file := io.BytesIO(), {}).dump(value)
    return file.getvalue()


def copied(value):
    """Returns a copy of a copy, since what has been loaded is saved again."""
    for _ in range(2):
        loader = pickle.Unpickler(io.BytesIO(pickle.dumps({}) + saved(value)))
        _namespace, value = loader.load(), loader.load()
    return value


def take(iterator, count):
    return list(itertools.islice(iterator, count))


@pytest.mark.parametrize("making", MAKING)
def test_it_goes_on_from_any_point(making):
    for used in range(40):
        original = eval(making, vars(operator) | vars(itertools))
        take(original, used)
        copy = copied(original)
        assert take(copy, 50) == take(original, 50), used


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Python pickles them itself")
@pytest.mark.other_platform
@pytest.mark.parametrize(
    "making",
    [
        "accumulate(count())",
        "chain(count(), 'a')",
        "cycle(count())",
        "map(itemgetter(0), groupby(count()))",
        "tee(count())[0]",
    ],
)
def test_it_does_not_grow_with_each_waking(making):
    original, copy = (eval(making, vars(operator) | vars(itertools)) for _ in range(2))
    sizes = []
    for _ in range(20):
        assert next(copy) == next(original)
        sizes.append(len(saved(copy := copied(copy))))
    assert sizes[-1] < sizes[1] + 100


def test_a_source_stays_shared():
    source = iter(range(9))
    source, odd = copied((source, itertools.islice(source, 1, None, 2)))
    assert [next(odd), next(source), next(odd)] == [1, 2, 4]


@pytest.mark.parametrize("used", [0, 1, 56, 57, 58, 130, 300])
def test_tees_keep_their_places_and_read_their_source_once(used):
    tees = itertools.tee(iter(range(200)), 3)
    take(tees[0], used), take(tees[1], used // 2)
    assert list(map(list, copied(tees))) == list(map(list, tees))


def test_a_group_stays_tied_to_its_groupby():
    grouped = itertools.groupby("aabbbcc")
    (_, stale), (_, current) = next(grouped), next(grouped)
    grouped, stale, current = copied((grouped, stale, current))
    assert (list(stale), next(current), next(grouped)[0], list(current)) == ([], "b", "c", [])


def test_a_bar_chart_can_be_added_to_after_waking(session):
    run_ok(session, "import matplotlib.pyplot as plt; figure, axes = plt.subplots(); axes.bar(['a', 'b'], [1, 2])")
    assert not session.hibernate()
    assert printed(session, "print(axes.bar(['c'], [3])[0].get_center()[0].round())") == "2.0"
