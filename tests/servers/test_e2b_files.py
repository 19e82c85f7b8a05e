"""E2B's file calls other than reading and writing, through its client."""

import asyncio
from datetime import UTC, datetime, timedelta

import e2b
import httpx
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

from servers.test_e2b import at

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


@pytest.fixture
def sandbox(native_server):
    with Sandbox.create(**at(native_server)) as made:
        yield made


def test_a_large_listing_is_whole(sandbox):
    sandbox.run_code("for n in range(10_050): open(f'{n}.txt', 'w').close()")
    assert len(sandbox.files.list("~")) == 10_050


def test_listing(sandbox):
    files = sandbox.files
    assert (files.list("/home/user"), files.exists("~"), files.exists("d")) == ([], True, False)
    assert [files.make_dir("d/empty"), files.make_dir("/home/user/d/empty")] == [True, False]
    files.write("d/sub/é.txt", "four")
    assert [(each.name, each.type.value) for each in files.list("d")] == [("empty", "dir"), ("sub", "dir")]
    *_, listed = files.list("", depth=2**31)
    assert listed == files.get_info("d/sub/é.txt")
    assert (listed.path, listed.size, listed.permissions[:3]) == ("/home/user/d/sub/é.txt", 4, "-rw")
    assert datetime.now(UTC) - listed.modified_time < timedelta(hours=1)
    with pytest.raises(e2b.FileNotFoundException):
        files.list("absent")
    for call in (files.list, files.make_dir):
        with pytest.raises(e2b.InvalidArgumentException, match="ot a directory"):
            call("d/sub/é.txt")


def test_a_listing_never_follows_a_link_out(sandbox):
    sandbox.commands.run("mkdir d; touch d/a; ln -s /etc out; ln -s ../.. up; ln -s d in")
    listed = [(each.name, each.symlink_target) for each in sandbox.files.list(".", depth=3)]
    assert listed == [("d", None), ("a", None), ("in", "d"), ("out", "/etc"), ("up", "../..")]
    assert [each.path for each in sandbox.files.list("in")] == ["/home/user/in/a"]
    for path in ("out", "up", "/etc", ".."):
        with pytest.raises(e2b.InvalidArgumentException):
            sandbox.files.list(path)


def test_moving_and_removing(sandbox):
    sandbox.files.write("/tmp/a", "text")
    assert sandbox.commands.run("cat /tmp/a").stdout == "text"
    assert sandbox.files.rename("/tmp/a", "d/b").path == "/home/user/d/b"
    assert (sandbox.files.read("d/b"), sandbox.files.exists("/tmp/a")) == ("text", False)
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.rename("absent", "b")
    sandbox.files.remove("d")
    sandbox.files.remove("d")
    assert not sandbox.files.exists("d")


def test_watching(sandbox):
    def after(command):
        sandbox.commands.run(command)
        return [(event.name, event.type.value) for event in deep.get_new_events()]

    sandbox.files.make_dir("d")
    shallow, deep = sandbox.files.watch_dir("."), sandbox.files.watch_dir(".", recursive=True)
    assert after("echo 1 > d/a") == [("d/a", "create"), ("d/a", "write")]
    assert after("echo 2 >> d/a") == [("d/a", "write")]
    assert after("chmod 400 d/a") == [("d/a", "chmod")]
    assert after("mv d/a d/b") == [("d/a", "rename"), ("d/b", "create")]
    assert shallow.get_new_events() == []
    assert after("rm -f d/b") == [("d/b", "remove")]
    deep.stop()
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.watch_dir("absent")


def test_the_async_client_is_told_of_changes(native_server, sandbox):
    async def main():
        same, events = await AsyncSandbox.connect(sandbox.sandbox_id, **at(native_server)), asyncio.Queue()
        watch = await same.files.watch_dir(".", events.put_nowait)
        await same.files.make_dir("d")
        event = await events.get()
        await watch.stop()
        return event.name, event.type.value

    assert asyncio.run(main()) == ("d", "create")


def test_a_signed_url_gives_one_file_in_one_direction(sandbox):
    up, down = sandbox.upload_url("a b", use_signature_expiration=600), sandbox.download_url("a b")
    assert httpx.post(up, files={"file": b"sent"}).status_code == 200
    assert httpx.get(down).content == b"sent"
    refused = [
        httpx.get(up),
        httpx.post(down, content=b""),
        httpx.get(down.replace("a%20b", "other")),
        httpx.get(sandbox.download_url("a b", use_signature_expiration=-10)),
        httpx.post(up.replace("signature_expiration=", "signature_expiration=9"), content=b""),
        httpx.get(down.replace("/files", "/contexts")),
    ]
    sandbox.kill()
    assert [each.status_code for each in [*refused, httpx.get(down)]] == [401] * 7


def test_metadata_follows_a_file_until_it_is_replaced(sandbox):
    sandbox.files.make_dir("tagged")
    watch = sandbox.files.watch_dir("tagged", include_entry=True, allow_network_mounts=True)
    assert sandbox.files.write("tagged/a", "x", metadata={"Author": "Ada"}).metadata == {"author": "Ada"}
    assert watch.get_new_events()[0].entry.metadata == {"author": "Ada"}
    watch.stop()
    sandbox.commands.run("mv tagged/a tagged/b")
    assert [each.metadata for each in sandbox.files.list("tagged")] == [{"author": "Ada"}]
    sandbox.files.write("tagged/b", "y")
    assert sandbox.files.get_info("tagged/b").metadata is None
    with pytest.raises(e2b.SandboxException, match="4,000 bytes"):
        sandbox.files.write("tagged/c", "", metadata={"long": "x" * 4000})
