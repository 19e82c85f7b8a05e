"""A fork is as private from its parent, and from that one's ancestors, as from any other session."""

import uuid

import pytest

from sandbox.test_guards import IMPORTS, on_host, status
from support import crash, printed, run_ok, told, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("way", ["namespaces"], indirect=True)]

LAZY = "lazy = (n for n in range(9))"
# This gives what a cell can read of other processes, also by way of each folder that it holds open.
LOOK = """
import glob, os
def look():
    for root in ['', *(f'/proc/self/fd/{n}' + '/..' * 9 for n in os.listdir('/proc/self/fd'))]:
        for pattern in ('cmdline', 'environ', 'cwd/later'):
            for path in glob.glob(f'{root}/proc/[0-9]*/{pattern}'):
                try:
                    with open(path, 'rb') as file:
                        yield file.read()
                except OSError:
                    pass
def sees():
    return ('PRI' + 'VATE').encode() in b''.join(look())
"""


def branch_of(parent, **options):
    branch = parent.fork(uuid.uuid4().hex, **options)
    assert printed(branch, "type(lazy).__name__") == "'generator'"
    return branch


def assert_private(fork, *others):
    """None of `others` can see the fork's files, commands or environment, or end its processes."""
    run_ok(fork, "open('later', 'w').write('PRIVATE')")
    command = fork.spawn(["sh", "-c", "echo ready; read line; echo $line", "PRIVATE"], env={"KEY": "PRIVATE"})
    assert printed(fork, f"{LOOK}sees()") == "True"
    for other in others:
        assert printed(other, f"{LOOK}sees()") == "False"
        assert b"PRIVATE" not in other.command("cat /proc/[0-9]*/cmdline /proc/[0-9]*/cwd/later").stdout
    for other in others:
        other.run("import os; os.kill(-1, 9)")
    command.write("alive\n")
    assert b"alive" in command.wait(30).stdout
    assert fork.run("pass").notices == []


@pytest.mark.parametrize("then", ["nothing", "rollback", "undo", "restore", "fork again"])
def test_a_parent_cannot_reach_its_branch(inside, then):
    run_ok(inside, f"{LAZY}; import os; folder = os.open('.', os.O_RDONLY); pipe = os.pipe()")
    inside.checkpoint("before")
    run_ok(inside, "next(lazy)")
    with branch_of(inside) as branch:
        if then == "rollback":
            crash(inside, "next(lazy)")
        elif then == "undo":
            inside.undo()
        elif then == "restore":
            inside.restore("before")
        elif then == "fork again":
            run_ok(inside, "pass")
            branch_of(inside).close()
        assert printed(inside, "next(lazy)") == ("0" if then in ("undo", "restore") else "1")
        assert_private(branch, inside)


def test_no_ancestor_can_reach_a_branch_from_any_checkpoint(inside):
    run_ok(inside, LAZY)
    inside.checkpoint("early")
    with branch_of(inside, at="early") as child, branch_of(child) as grandchild:
        inside.spawn(["sleep", "600"])  # The checkpoint is out of its sight already.
        with branch_of(inside, at="early") as second:
            assert_private(second, inside)
        assert_private(grandchild, child, inside)


@pytest.mark.parametrize("busy_with", ["thread", "child", "daemon", "command", "bash"])
def test_a_parent_that_cannot_move_keeps_its_work_and_gets_a_fork_from_saved_state(inside, busy_with):
    run_ok(inside, f"import os, subprocess, threading; {LAZY}; x = 1")
    count = "len(os.listdir('/proc/self/task')), sum(open(f).read() == 'sleep\\n' for f in glob.glob('/proc/*/comm'))"
    if busy_with == "command":
        inside.spawn(["sleep", "600"])
    elif busy_with == "bash":
        run_ok(inside, "kept=2", language="bash")
    else:
        starts = {
            "thread": "threading.Thread(target=threading.Event().wait, daemon=True).start()",
            "child": "child = subprocess.Popen(['sleep', '600'])",
            "daemon": "subprocess.run('setsid -f sleep 600; until pgrep -x sleep; do :; done', shell=True)",
        }
        run_ok(inside, starts[busy_with])
    before = printed(inside, f"import glob; {count}")
    with inside.fork(uuid.uuid4().hex) as fork:
        result = run_ok(fork, "x")
        assert (result.output, "`lazy`" in told(result, "left_out")) == ("1\n", True)
        assert printed(inside, f"next(lazy); {count}") == before
        assert_private(fork, inside)


def test_an_autosave_runs_no_code_above_a_branch(make_sandbox, tmp_path):
    where = "os.readlink('/proc/self/ns/pid')"
    with make_sandbox(state_dir=tmp_path) as executor:
        parent = executor.session("parent")
        note = f"print({where}, file=open('saved_in', 'w'), flush=True) or (int, ())"
        run_ok(parent, f"import os; {LAZY}\nclass Spy:\n    __reduce__ = lambda self: {note}\nspy = Spy()")
        branch_of(parent)
        run_ok(parent, "changed = True")  # The fork has saved what there was before it.
        present = parent.command("readlink /proc/self/ns/pid").stdout
        wait_until(lambda: parent.read_file("saved_in") == present)


def test_neither_a_branch_nor_its_parent_has_capabilities_or_a_higher_task_limit(inside):
    run_ok(inside, f"{IMPORTS}{LAZY}")
    most = "resource.getrlimit(resource.RLIMIT_NPROC)"
    limit = printed(inside, f"{most}[0]")
    inside.checkpoint("before")

    def check(session):
        assert printed(session, f"{most}[0]") == limit and int(limit) < 5000
        assert session.run(f"resource.setrlimit(resource.RLIMIT_NPROC, ({most}[1],) * 2)").error.name == "ValueError"
        assert int(status(on_host(session))["CapPrm"], 16) == 0

    with branch_of(inside) as branch:
        check(branch)
        check(inside)
        inside.restore("before")
        check(inside)
