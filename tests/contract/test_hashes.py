"""Text hashes alike in every kernel, so a set keeps its order wherever a session wakes."""

import pytest

from kernelexec import BuiltInCodeExecutor
from support import printed


@pytest.mark.slow
@pytest.mark.executors("local", "namespaces", "landlock", "portable", "container")
def test_hashes_are_those_of_any_other_kernel(make_executor):
    with make_executor() as executor:
        session = executor.session("s")
        code = "print(hash('user-7'), hash(b'a'))"
        first = printed(session, code)
        assert printed(session, f'!python -c "{code}"') == first
    with BuiltInCodeExecutor(preload=[]) as executor:
        assert printed(executor.session("s"), code) == first
