"""What the host does across languages, shown with bash and Python."""

import uuid
from pathlib import Path

import pytest

from kernelexec import CodeExecutorContext, UnsafeLocalCodeExecutor
from kernelexec.errors import KernelError, KernelExecError, UnsupportedError
from kernelexec.kernel.worker import Worker
from support import cases, run_ok, told


def test_aliases_in_any_case_name_one_shell(executor, session):
    session.run("n=1", "BASH")
    assert [session.run("echo $n", name).stdout for name in ("sh", "Shell")] == ["1\n", "1\n"]
    assert executor.is_supported_language("SH")


def test_one_workspace_and_its_images(session):
    session.run("import PIL.Image; PIL.Image.new('RGB', (9, 9)).save('a.png')")
    result = session.run("cp a.png b.png; echo text > c.txt", "bash")
    assert len(result.images) == 1
    assert session.run("print(open('c.txt').read(), end='')").stdout == "text\n"


def test_seeds_arrive_and_the_others_are_named_once(executor, session):
    context = CodeExecutorContext(session_id=session.session_id, variables={"n": 41, "rows": [1], "IFS": "4"})
    first, second = (executor.execute("echo $n", "bash", context=context) for _ in range(2))
    assert first["output"] == second["output"] == "41\n"
    assert all(name in " ".join(first["notices"]) for name in ("`rows`", "`IFS`"))
    assert second["notices"] == []


def test_atomic_is_refused(session):
    with pytest.raises(UnsupportedError, match="only Python"):
        session.run("touch made", "bash", atomic=True)
    assert session.list_files() == []


def test_neither_undo_nor_a_rollback_takes_back_a_bash_cell(session):
    session.run("x = 1")
    session.run("echo kept > file", "bash")
    with pytest.raises(KernelExecError, match="bash cell 2"):
        session.undo()
    assert session.run("open('file', 'w').write('spoilt'); 1 / 0", atomic=True).state == "rolled_back"
    assert session.read_file("file") == b"kept\n"


def test_a_death_costs_one_language_its_state(session):
    session.run("x = 1")
    result = session.run("n=1; echo last; kill -9 $$", "bash")
    assert (result.status, result.exit_code, result.state, result.stdout) == ("crashed", 137, "lost", "last\n")
    assert session.run("echo ${n-gone}; n=2", "bash").stdout == "gone\n"
    assert session.run("print(x); import os; os._exit(1)").stdout == "1\n"
    assert session.run("echo $n", "bash").stdout == "2\n"


@pytest.mark.slow
def test_the_memory_limit_covers_bash(make_executor):
    with make_executor(max_memory=200) as executor, executor.session("s") as session:
        session.run("x = 1")
        assert session.run("printf -v big %400000000s; sleep 600", "bash").status == "out_of_memory"
        assert session.run("print(x)").stdout == "1\n"


BASH_STATE = r"""
mkdir -p "a b/c"; pushd "a b" >/dev/null; cd c
text='it'"'"'s $(touch ran)'; declare -A map=(["k ]"]='$HOME') empty; list=(1 "2 3"); list[7]=z
declare -i n=4; declare -n ref=text; readonly fixed=1; export BIN=$PWD/bin; unset PAGER
greet() { echo "hi $1"; }; export -f greet; alias ll='echo ll'
set -o pipefail -u; shopt -s nullglob; umask 027; set -- p "q r"
"""
BASH_QUESTION = """
declare -p text map list n ref fixed; empty[key]=1; echo "${!empty[@]} ${PWD##*/} ${#DIRSTACK[@]} ${PAGER-none} $2"
[[ $BIN == $PWD/bin ]] && bash -c 'greet you'; ll; shopt nullglob; echo $- $SHELLOPTS; umask; ls
"""


@pytest.mark.slow
def test_bash_wakes_and_forks_as_it_was(make_executor, tmp_path):
    with make_executor(state_dir=tmp_path) as executor, executor.session("s") as session:
        session.run(BASH_STATE, "bash")
        assert session.hibernate() == []
        fork = session.fork("copy")
        twin = executor.session("twin")
        twin.run(BASH_STATE, "bash")
        expected = twin.run(BASH_QUESTION, "bash")
        assert "hi you" in expected.stdout
        for each in (session, fork):
            result = each.run(BASH_QUESTION, "bash")
            assert (result.stdout, result.stderr, result.notices) == (expected.stdout, "", [])
        session.run("sleep 600 &", "bash")
        assert "background jobs" in session.hibernate()[0]


def test_a_fork_has_javascripts_plain_data_and_names_the_rest(session, javascript):
    code = """
const fs = require('fs'); fs.mkdirSync('sub'); process.chdir('sub'); process.env.MINE = '1'
const data = Object.freeze({list: [1n], when: new Date(0), map: new Map([[1, new Set()]]), text: Buffer.from('hi')})
let same = data.list, bytes = new Uint8Array(4), view = bytes.subarray(1), _private = 1
class Point {}; var holder = {point: new Point()}, getter = {get x() { return 1 }}
"""
    question = "view[0] = 7; console.log(data, same === data.list, bytes, Object.isFrozen(data), _private)\n"
    question += "console.log(process.cwd().endsWith('/sub'), process.env.MINE, fs.existsSync('.')); data = 1"
    session.run(code, "js")
    with session.fork(uuid.uuid4().hex) as copy:
        result, expected = copy.run(question, "js"), session.run(question, "js")
    assert "Assignment to constant" in expected.errors
    assert (result.stdout, result.errors) == (expected.stdout, expected.errors)
    assert all(f"`{name}`" in told(result, "left_out") for name in ("Point", "holder", "getter"))


def test_output_streams_and_is_capped(session):
    result = session.run("echo early; sleep 600", "bash", on_stdout=lambda _: session.interrupt())
    assert (result.status, result.stdout) == ("interrupted", "early\n")
    result = session.run("seq 500000", "bash")
    assert result.truncated
    assert len(result.stdout) < 51_000
    assert result.stdout.startswith("1\n2\n")
    assert result.stdout.endswith("500000\n")


def test_a_language_starts_on_first_use(session, monkeypatch):
    started, start = [], Worker.start
    monkeypatch.setattr(Worker, "start", lambda worker: started.append(worker.language.name) or start(worker))
    session.run("x = 1")
    assert started == ["python"]
    session.run(":", "bash")
    assert started == ["python", "bash"]


@pytest.mark.slow
def test_the_files_of_bash_go_with_the_executor():
    with UnsafeLocalCodeExecutor() as executor:
        folder = Path(executor.session("s").run('printf %s "$__kx_folder"', "bash").stdout)
        assert folder.is_dir()
    assert not folder.exists()


@pytest.mark.parametrize(
    ("language", "code"),
    cases(
        python=("python", "globals().update((f'v{n}', n) for n in range(12_000))"),
        bash=("bash", "eval v{0..11999}=1"),
        javascript=("javascript", "for (let n = 0; n < 12_000; n++) globalThis[`v${n}`] = n"),
    ),
)
def test_every_variable_is_listed(session, javascript, language, code):
    run_ok(session, code, language=language)
    assert len(session.variables(language=language)) == 12_000


def test_too_many_variables_to_list_are_refused_and_kept(session):
    run_ok(session, "globals().update((f'v{n}', n) for n in range(200_001))")
    with pytest.raises(KernelError, match="200,001 variables, and a list is limited to 200,000"):
        session.variables()
    assert session.get_variable("v200000") == 200_000
