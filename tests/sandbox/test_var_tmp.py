"""/var/tmp is a second name of the session's own temporary folder."""

import pytest

from kernelexec import Mount, PathError

pytestmark = pytest.mark.executors("namespaces", "container")


def test_it_is_the_sessions_own_and_part_of_its_state(make_executor):
    with make_executor(preload=[]) as executor:
        session = executor.session("one")
        session.write_file("/var/tmp/a", "host ")
        mapped = "import mmap; file = open('/var/tmp/a', 'r+b'); view = mmap.mmap(file.fileno(), 0)"
        assert session.run(mapped).status == "ok"
        writes = "open('/var/tmp/a', 'w').write('fork')\nif 'view' in dir(): view[:1] = b'F'"  # Only a branch has it.
        assert session.fork("fork").run(writes).status == "ok"
        session.run("open('/var/tmp/b', 'w').close(); 1 / 0", atomic=True)
        session.hibernate()
        assert session.command("cat /var/tmp/[ab] /tmp/a").stdout == b"host host "
        assert executor.session("two").command("test -e /var/tmp/a").exit_code == 1


def test_it_is_no_way_round_a_mount(make_executor, tmp_path):
    (tmp_path / "a").write_text("given")
    mounts = [Mount(path=tmp_path, target=target) for target in ("/tmp/in/one", "/var/tmp/two")]
    with make_executor(preload=[], mounts=mounts) as executor:
        session = executor.session("one")
        session.command("for path in /var/tmp/in/one /tmp/two /var/tmp/home; do rmdir $path; echo x > $path/a; done")
        for path in ("/var/tmp/in/one", "/var/tmp/in", "/tmp/two", "/var/tmp/home"):
            with pytest.raises(PathError):
                session.delete_file(path, recursive=True)
        assert session.command("cat /tmp/in/one/a /var/tmp/two/a").stdout == b"givengiven"


def test_a_mount_may_take_its_place(make_executor, tmp_path):
    with make_executor(preload=[], mounts=[Mount(path=tmp_path, target="/var/tmp", writable=True)]) as executor:
        executor.session("one").command("touch /var/tmp/a /tmp/b")
    assert [each.name for each in tmp_path.iterdir()] == ["a"]
