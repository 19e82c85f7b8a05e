"""A fork's inherited secrets follow its ancestors'."""

import pytest

from kernelexec import BuiltInCodeExecutor, Secret
from network.servers import serving
from support import run_ok, told

pytestmark = pytest.mark.isolated


@pytest.fixture
def site():
    with serving() as server:
        server.host = f"127.0.0.1:{server.server_port}"
        yield server


@pytest.fixture
def executor(site, tmp_path):
    with BuiltInCodeExecutor(network=[site.host], state_dir=tmp_path, preload=[]) as opened:
        yield opened


@pytest.fixture
def give(executor, site):
    def set_secrets(session_id, **values):
        session = executor.session(session_id, secrets={name: Secret(each, site.host) for name, each in values.items()})
        session.list_files()
        return session

    return set_secrets


@pytest.fixture
def sent(site):
    def send(session, name="KEY"):
        request = f"web.Request('http://{site.host}', headers=dict(A=os.environ[{name!r}]))"
        result = run_ok(session, f"import os, urllib.request as web; print(web.urlopen({request}).read())")
        assert "-value" not in result.output
        return site.seen[-1]["headers"]["A"]

    return send


def test_a_new_value_reaches_every_fork_that_has_none_of_its_own(give, sent):
    parent = give("parent", KEY="first-value", OTHER="other-value")
    assert sent(parent) == "first-value"
    child, sleeper, own = parent.fork_many(["child", "sleeper", "own"])
    grandchild, below_own = child.fork("grandchild"), own.fork("below own")
    assert sent(grandchild) == sent(below_own) == "first-value"
    sleeper.hibernate()
    child.close()
    give("own", KEY="its-own-value", OTHER="other-value")
    give("parent", KEY="second-value", OTHER="another-value")
    assert [sent(each) for each in (grandchild, sleeper)] == ["second-value"] * 2
    assert [sent(each) for each in (own, below_own)] == ["its-own-value"] * 2
    assert sent(below_own, "OTHER") == "another-value"


def test_a_removed_secret_goes_from_the_forks_too(give, sent):
    parent = give("parent", KEY="first-value", OTHER="other-value")
    fork = parent.fork("fork")
    assert sent(fork) == "first-value"
    parent.close()
    give("parent", OTHER="other-value")
    assert sent(fork).startswith("secret-KEY-") and sent(fork, "OTHER") == "other-value"
    assert "KEY" in told(fork.run("1"), "secrets")


def test_a_stranger_with_a_deleted_parents_id_gives_the_forks_nothing(executor, give, sent):
    fork = give("parent", KEY="first-value").fork("fork")
    executor.manager.delete("parent")
    give("parent", KEY="a-strangers-value")
    assert sent(fork) == "first-value"
