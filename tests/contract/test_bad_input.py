import threading

import pytest

import kernelexec as kx
from support import cases, printed, run_ok


@pytest.mark.whole_on("namespaces", "portable", "ray")
@pytest.mark.parametrize(
    ("misuse", "error", "cause"),
    cases(
        language=(lambda s: s.run("1", "cobol"), kx.UnsupportedLanguageError, "cobol"),
        zero_timeout=(lambda s: s.run("1", timeout=0), kx.OptionError, "timeout"),
        nan_timeout=(lambda s: s.run("1", timeout=float("nan")), kx.OptionError, "timeout"),
        code_type=(lambda s: s.run(b"1"), kx.OptionError, "bytes"),
        code_size=(lambda s: s.run("#" * 5_000_001), kx.LimitError, "5,000,000"),
        callback=(lambda s: s.run("1", on_stdout="print"), kx.OptionError, "on_stdout"),
        late_env=(lambda s: s.run("1", env={"TZ": "UTC"}), kx.OptionError, "TZ"),
        name=(lambda s: s.set_variable("a b", 1), kx.VariableError, "a b"),
        keyword=(lambda s: s.get_variable("class"), kx.VariableError, "class"),
        unsendable=(lambda s: s.set_variable("mine", threading.Lock()), kx.VariableError, "mine"),
        unreadable=(lambda s: s.get_variable("lazy"), kx.VariableError, "lazy"),
        parent=(lambda s: s.write_file("../out", ""), kx.PathError, "out"),
        link=(lambda s: s.read_file("up/x"), kx.PathError, "up"),
        pipe=(lambda s: s.read_file("pipe"), kx.PathError, "pipe"),
        missing=(lambda s: s.read_file("absent"), kx.WorkspaceFileNotFoundError, "absent"),
        huge_file=(lambda s: s.read_file("huge"), kx.LimitError, "huge"),
        input_path=(lambda s: s.run("mine = 2", input_files={"../out": ""}), kx.PathError, "out"),
    ),
)
def test_misuse_names_its_cause_and_harms_nothing(session, misuse, error, cause):
    run_ok(session, "mine = 1; lazy = (n for n in [1])\n!ln -s .. up; mkfifo pipe; truncate -s 1025M huge")
    with pytest.raises(error, match=cause):
        misuse(session)
    assert printed(session, "mine") == "1"


@pytest.mark.parametrize("option", [{"timout": 1}, {"timeout": -1}, {"max_sessions": 0}, {"ttl": "1"}], ids=str)
def test_a_bad_option_is_named(make_executor, option):
    with pytest.raises(kx.OptionError, match=next(iter(option))):
        make_executor(**option)


def test_a_seed_that_cannot_be_sent_fails_only_its_own_call(executor, session):
    with pytest.raises(kx.VariableError, match="lock"):
        executor.execute("1", context=kx.CodeExecutorContext(session.session_id, {"lock": threading.Lock()}))
    assert printed(session, "1") == "1"


def test_what_is_closed_says_so(make_executor, session):
    executor = make_executor()
    for closed, use in ((executor, executor.execute), (session, session.run)):
        closed.close()
        closed.close()
        with pytest.raises(kx.ClosedError, match="closed"):
            use("1")


def test_a_kernel_that_cannot_start_reports_its_stderr(make_executor):
    with make_executor(env={"PYTHONMALLOC": "nonsense"}) as executor:
        for _ in range(3):  # The kernel's exit races with the host's first message.
            with pytest.raises(kx.KernelStartError, match="unknown allocator"):
                executor.execute("1")
