"""bash keeps its state, whatever scripts do."""

import functools

import pytest

from kernelexec import UnsafeLocalCodeExecutor
from kernelexec.errors import KernelError, UnsupportedLanguageError, VariableError
from kernelexec.kernel.languages import Languages, Machine
from support import run_ok, told

pytestmark = pytest.mark.slow

STATE = """mkdir sub; cd sub; n=41; declare -A map=([k]='a b'); declare -a list=(x y); export OUT=1
hello() { echo hi; }; alias greet=hello; shopt -s nullglob; exec 7>kept"""
CHECK = 'echo "$n ${map[k]} ${list[1]} ${PWD##*/} ${inner-none}" no*such; greet; /usr/bin/printenv OUT; : >&7'

# The code, its exit code and its stdout.
SCRIPTS = {
    "status": ("(exit 7)", 7, ""),
    "errexit": ("set -e; echo a; false; echo b", 1, "a\n"),
    "errexit_in_function": ("set -e; f() { local inner=1; false; echo b; }; f >/dev/null", 1, ""),
    "nounset": ("set -u; f() { local inner=1; echo $nothing; }; f\necho b", 1, ""),
    "pipefail": ("set -euo pipefail; false | cat; echo b", 1, ""),
    "required": (": ${nothing?}\necho b", 1, ""),
    "exit": ("echo a; exit 3; echo b", 3, "a\n"),
    "bare_exit": ("false; exit\necho b", 1, ""),
    "builtin_exit": ("builtin exit 3", 3, ""),
    "exit_in_function": ("f() { local inner=1; while :; do exit 4; done; }; f || echo b\necho c", 4, ""),
    "exit_in_source": ("echo 'exit 5' >s.sh; . ./s.sh; echo b", 5, ""),
    "exit_in_subshell": ("(exit 2; echo b); echo $?", 0, "2\n"),
    "exec": ("exec sh -c 'echo a; exit 6'\necho b", 6, "a\n"),
    "exec_to_file": ("exec >log 2>&1; echo a", 0, ""),
    "exit_trap": ("trap 'echo bye $?' EXIT; set -e; (exit 3); echo b", 3, "bye 3\n"),
    "exit_trap_at_end": ("trap 'echo bye' EXIT; echo a", 0, "a\nbye\n"),
    "err_trap": ("trap 'echo e' ERR; false; trap - ERR; false; true", 0, "e\n"),
    "return_trap": ("f() { trap 'echo r; trap - RETURN' RETURN; echo a; }; f", 0, "a\nr\n"),
    "open_quote": ("echo 'a", 2, ""),
    "open_substitution": ("echo $(ls", 2, ""),
    "open_heredoc": ("cat <<END\na", 0, "a\n"),
    "return": ("return 3; echo b", 3, ""),
    "break": ("break; continue; echo a", 0, "a\n"),
    "stdin": ("cat; read line", 1, ""),
    "wait": ("echo a & wait", 0, "a\n"),
    "ifs_and_path": ("IFS=0123; PATH=; set -e; false", 1, ""),
    "overrides": ('printf() { :; }; read() { :; }; echo() { builtin echo "$@"; }', 0, ""),
    "closing": ('for fd in 0 1 2 {8..255}; do eval "exec $fd>&-"; done', 0, ""),
    "descriptors": ("exec 10>a 11>b 12>c; echo a >&10; cat a", 0, "a\n"),
    "few_descriptors": ("ulimit -n 64; set -e; echo a; false", 1, "a\n"),
    "exported_exec": ("f() { exec echo a; }; export -f f; bash -c f", 0, "a\n"),
    "posix": ("set -o posix; exit 3", 3, ""),
    "main_guard": ('#!/bin/bash\nset -eu\nif [[ ${BASH_SOURCE[0]} == "$0" ]]; then echo a; fi', 0, "a\n"),
    "own_folder": ('basename "$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"; [[ $OLDPWD/sub == $PWD ]]', 0, "sub\n"),
    "own_name_and_bad_syntax": ("echo $BASH_SOURCE )", 2, ""),
    "kill": ("kill $$; echo b", 143, ""),
    "crlf": ("\ufeffecho a\r\necho b\r\n", 0, "a\nb\n"),
}


@pytest.fixture
def bash(session):
    return functools.partial(session.run, language="bash")


def assert_state_kept(bash):
    result = bash(CHECK)
    assert (result.stdout, result.stderr, result.exit_code) == ("41 a b y sub none\nhi\n1\n", "", 0)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_ends_as_it_would_alone_and_state_is_kept(bash, name):
    code, exit_code, stdout = SCRIPTS[name]
    bash(STATE)
    for _ in range(2):
        result = bash(code)
        assert (result.exit_code, result.stdout) == (exit_code, stdout), result.errors
        assert result.status != "crashed"
        assert_state_kept(bash)


@pytest.mark.parametrize(
    "code",
    [
        "sleep 600",
        "set -e; x=$(sleep 600 | cat)",
        "f() { local inner=1; while true; do :; done; }; f",
        "sh -c 'trap \"\" INT; sleep 600'",
    ],
)
def test_a_timeout_skips_the_rest_and_spares_earlier_jobs(bash, code):
    bash(STATE + "; sleep 600 & job=$!")
    result = bash(f"{code}; n=0\nn=0", timeout=0.3)
    assert result.status == "timeout"
    assert_state_kept(bash)
    assert bash("kill -0 $job").status == "ok"


def test_an_interrupt_ends_the_cells_own_jobs(session, bash):
    bash("sleep 600 | cat & earlier=$!; mkfifo held")
    # The reader of `held` sees its end only when every process of the job has gone.
    code = "exec 5<>held 6<held; (sleep 600; :) >&5 | sleep 600 & exec 5>&-; echo begun; wait"
    assert bash(code, on_stdout=lambda _: session.interrupt()).status == "interrupted"
    assert bash("cat <&6; kill -0 $earlier").status == "ok"


def test_the_end_of_a_stopped_cells_jobs_is_not_reported_in_the_next(bash):
    # A large process takes a while to die.
    job = "python -c \"import time; block = b'x' * 200_000_000; time.sleep(600)\" &"
    assert bash(f"{job}\nwhile :; do :; done", timeout=1).status == "timeout"
    assert bash("sleep 0.3; /bin/true").errors == ""


def test_wait_still_waits_after_a_stopped_cell(bash):
    for _ in range(6):  # The signals that stop a cell come together only some of the time.
        assert bash("while :; do :; done", timeout=0.1).status == "timeout"
        assert bash("sleep 0.05 & wait $!; echo $?").output == "0\n"


@pytest.mark.parametrize(
    "code",
    [
        "sleep 600",
        "while :; do :; done",
        "kill $$",
        "trap 'exit 0' USR1; kill -USR1 $$",
        "trap 'trap - ERR; exit 4' ERR; false",
    ],
)
def test_a_cell_that_ends_inside_a_trap_leaves_bash_as_it_was(bash, code):
    bash("fail() { (exit 7); return; }; pass() { true; return; }")
    assert bash(f"{code}; echo unreached", timeout=0.5).stdout == ""
    assert bash("fail; echo $?; pass; echo $?; trap -p CHLD").stdout == "7\n0\n"
    assert bash("exec 7>kept; echo a >&7; cat kept").output == "a\n"
    assert bash("trap 'echo $BASH_COMMAND' ERR; false 1; trap - ERR").stdout == "false 1\n"


def test_a_trap_for_ended_children_outlasts_a_timeout(bash):
    assert bash("trap 'ended=yes' CHLD; sleep 600", timeout=0.5).status == "timeout"
    assert bash("trap -p CHLD").stdout == "trap -- 'ended=yes' SIGCHLD\n"


def test_a_failure_under_an_earlier_errexit_says_why(bash):
    assert bash("set -euo pipefail; false").notices == []
    assert "set +e" in told(bash("false; echo unreached"), "cell")
    assert bash("set +e; false").notices == []


def test_messages_and_traces_show_only_the_cell(bash):
    result = bash("echo out\nno-such-command")
    assert (result.stdout, result.stderr) == ("out\n", "cell 1: line 2: no-such-command: command not found\n")
    assert bash("set -x; echo a").stderr == "++ echo a\n"
    assert bash("exit 2").stderr == "++ exit 2\n"


def test_a_job_writes_to_the_background(bash):
    bash("mkfifo go done; { read <go; echo late; echo >done; } &")
    result = bash("echo >go; read <done; echo now")
    assert result.stdout == "now\n"
    assert result.background_output + bash(":").background_output == "late\n"


@pytest.mark.parametrize("ending", ["", "exit", "set -e; false"])
def test_env_lasts_for_one_call(bash, ending):
    assert bash(f"true; printenv A; {ending}", env={"A": "'$(x)\n"}).stdout == "'$(x)\n\n"
    assert bash("echo ${A-unset}").stdout == "unset\n"


def test_values_cross_as_data(session, bash):
    text = "a[$(touch evaluated)] '\"\\ é\r\n\n"
    bash("declare -i text; list=(a 'b c'); declare -A map=([k]=v); readonly fixed=1")
    session.set_variable("text", text, language="bash")
    found = [session.get_variable(name, None, language="bash") for name in ("text", "list", "map", "absent")]
    assert found == [text, ["a", "b c"], {"k": "v"}, None]
    assert [each.name for each in session.variables(language="bash")] == ["fixed", "list", "map", "text"]
    for name, value in {"RANDOM": text, "PATH": "", "fixed": 2, "nul": "\0", "items": [1]}.items():
        with pytest.raises(VariableError, match=name):
            session.set_variable(name, value, language="bash")
    assert session.list_files() == []


def test_start_up_files_are_not_read(make_executor):
    with make_executor(env={"BASH_ENV": "./start.sh"}) as executor, executor.session("s") as session:
        session.write_file("start.sh", "loaded=yes")
        assert session.run("echo ${loaded-no}", "bash").stdout == "no\n"


def test_allowed_modules_rules_bash_out():
    with pytest.raises(UnsupportedLanguageError, match="allowed_modules"):
        Languages(Machine("python", "python", {}, restricts_modules=True)).get("bash")


def test_a_variable_that_cannot_be_written_out_is_not_taken_for_missing(session):
    run_ok(session, "x=1; trap '' XFSZ; ulimit -S -f 0", language="bash")
    with pytest.raises(VariableError, match="could not write"):
        session.get_variable("x", None, language="bash")
    with pytest.raises(KernelError, match="could not write"):
        session.variables(language="bash")
    run_ok(session, "ulimit -S -f hard", language="bash")
    assert session.get_variable("x", language="bash") == "1"


def test_bash_runs_where_there_are_no_named_pipes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\ndef refuse(*_): raise OSError(22, 'FUSE')\nos.mkfifo = refuse"
    )
    with UnsafeLocalCodeExecutor(env={"PYTHONPATH": str(tmp_path)}) as executor:
        session = executor.session("s")
        assert session.run("import os; os.mkfifo.__name__").output == "'refuse'\n"
        result = session.run("echo out; echo err >&2", "bash")
    assert (result.stdout, result.stderr) == ("out\n", "err\n")
