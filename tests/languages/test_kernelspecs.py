"""Installed kernelspecs as languages, shown on IRkernel."""

import json
import sys
import uuid

import pytest

from kernelexec import BuiltInCodeExecutor, UnsupportedLanguageError
from kernelexec.kernel.languages import Languages, Machine, kernelspecs

pytestmark = pytest.mark.slow

IPYKERNEL = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]


@pytest.fixture(scope="module")
def r_session(executor):
    if "ir" not in executor.get_supported_languages():
        pytest.skip("IRkernel is not installed")
    with executor.session(uuid.uuid4().hex) as opened:
        yield opened


@pytest.fixture
def r(r_session):
    return lambda code, language="ir", **options: r_session.run(code, language=language, **options)


def install(home, name, argv, **fields):
    folder = home / ".local/share/jupyter/kernels" / name
    folder.mkdir(parents=True)
    (folder / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": name, **fields}), "utf-8-sig")
    return folder


def program(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    (path.parent.parent / "lib").mkdir(exist_ok=True)
    path.touch(0o755)
    return str(path)


def machine(home, **fields):
    return Machine(sys.executable, "python", {"HOME": str(home), "PATH": "/usr/bin:/bin"}, **fields)


def test_state_is_shared_by_every_spelling(r):
    assert r("x <- 41").exit_code == 0
    assert [r("cat(x + 1)", name).output for name in ("IR", "r", " R ")] == ["42"] * 3


def test_env_lasts_one_call(r):
    code, odd = "cat(Sys.getenv(c('ONCE', 'KEPT'), 'unset'), sep='|')", "\"'\\ {春}\n" * 2000
    r("Sys.setenv(KEPT = 'own'); before <- ls()")
    assert r(code, env={"ONCE": odd, "KEPT": ""}).output == f"{odd}|"
    assert r("repeat {}", env={"KEPT": "call"}, timeout=1).status == "timeout"
    assert r(code).output == "unset|own"
    assert r("cat(setdiff(ls(), before))").output == "before"


def test_streams_and_values(r):
    result = r("cat('春\\n'); message('aside'); 1 + 1")
    assert (result.stdout, result.stderr.strip()) == ("春\n", "aside")
    assert "[1] 2" in result.output


@pytest.mark.parametrize(("code", "cause"), [("stop('no luck')", "no luck"), ("1 +* 2", "unexpected")])
def test_an_error_keeps_the_state(r, code, cause):
    r("kept <- 5")
    result = r(code)
    assert result.exit_code == 1 and cause in result.errors
    assert r("cat(kept)").output == "5"


@pytest.mark.parametrize("wait", ["repeat {}", "Sys.sleep(60)"])
def test_a_timeout_keeps_the_state(r, wait):
    r("kept <- 5")
    result = r(f"{wait}\nkept <- 6", timeout=1)
    assert (result.status, result.state, r("cat(kept)").output) == ("timeout", "kept", "5")


@pytest.mark.parametrize(
    ("code", "count"),
    [("plot(1:3); lines(1:3)", 1), ("plot(1:3); hist(1:9)", 2), ("png('p.png'); plot(1); invisible(dev.off())", 1)],
)
def test_one_image_for_a_plot(r, code, count):
    result = r(code)
    assert (len(result.images), result.errors) == (count, "")


def test_a_prompt_gets_an_empty_answer(r):
    assert r("cat(nchar(readline('Name?')))").output == "0"


def test_the_workspace_is_shared(r, r_session):
    r_session.run("open('in.txt', 'w').write('7\\n')")
    r("writeLines(paste0(readLines('in.txt'), '!'), 'out.txt')")
    assert r_session.run("print(open('out.txt').read(), end='')").output == "7!\n"


def test_most_of_the_default_memory_is_left_for_cells(r):
    assert r("big <- numeric(350 * 2^17); cat(sum(big)); rm(big); invisible(gc())").output == "0"


def test_a_crash_loses_only_its_own_state(r, r_session):
    r_session.run("kept = 5")
    r("kept <- 5")
    assert r("tools::pskill(Sys.getpid(), tools::SIGKILL)").state == "lost"
    assert (r("cat(exists('kept'))").output, r_session.get_variable("kept")) == ("FALSE", 5)


def test_a_users_own_ipykernel(make_executor, tmp_path, monkeypatch):
    install(tmp_path, "Mine", IPYKERNEL, env={"WHOSE": "mine"})
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / ".local/share"))
    with make_executor(kernel="MINE", timeout=60) as executor:
        session = executor.session("s")
        assert session.run("import os; print(os.environ['WHOSE'])").output == "mine\n"
        session.set_variable("n", 3, language="mine")
        assert session.run("import os; print(os.environ['WHOSE'], n)", language="Mine").output == "mine 3\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "argv"),
        ('{"argv": ["sh"], "env": {"A": 1}}', "env"),
        ('{"argv": ["/no/such/program"]}', "/no/such/program"),
        ('{"argv": ["python", "-m", "kernelexec.jupyter"]}', "own kernel"),
    ],
)
def test_an_unusable_spec_is_not_listed_and_says_why(tmp_path, content, cause):
    (install(tmp_path, "odd", []) / "kernel.json").write_text(content)
    assert "odd" not in kernelspecs.names(machine(tmp_path))
    with pytest.raises(UnsupportedLanguageError, match=cause):
        Languages(machine(tmp_path)).get("odd")


def test_a_language_must_lead_to_one_spec(tmp_path):
    for name, language in {"a": "Twice", "b": "twice", "c": "Once", "shell": "once"}.items():
        install(tmp_path, name, ["sh"], language=language)
    languages = Languages(machine(tmp_path))
    assert languages.get("ONCE").worker == languages.get("c").worker and languages.get("once").name == "c"
    assert not languages.get("c").holds(1)
    with pytest.raises(UnsupportedLanguageError, match="a, b"):
        languages.get("twice")


def test_allowed_modules_rules_kernelspecs_out(tmp_path):
    install(tmp_path, "mine", IPYKERNEL)
    restricted = machine(tmp_path, restricts_modules=True)
    assert kernelspecs.names(restricted) == kernelspecs.runtime_paths(restricted) == []
    with pytest.raises(UnsupportedLanguageError, match="allowed_modules"):
        Languages(restricted).get("mine")


def test_only_specs_and_runtimes_are_exposed(tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    (project / ".git").mkdir(parents=True)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/lib").symlink_to(home)
    for name in ("home", "project", "runtime", "linked"):
        home.mkdir(exist_ok=True)
        kernels = install(home, name, [program(tmp_path / name / "bin/kernel")]).parent
    (project / "kernel.json").write_text('{"argv": ["sh"]}')
    (kernels / "link").symlink_to(project)
    exposed = {path for path in kernelspecs.runtime_paths(machine(home)) if path.startswith(str(tmp_path))}
    runtimes = ("home/bin/kernel", "project/bin/kernel", "runtime/bin", "runtime/lib", "linked/bin")
    assert exposed == {
        *(str(kernels / name) for name in ("home", "project", "runtime", "linked")),
        *(str(tmp_path / path) for path in runtimes),
    }


def test_a_spec_that_a_cell_could_have_written_is_not_used(tmp_path):
    folder = tmp_path / "jupyter" / "kernels" / "planted"
    folder.mkdir(parents=True)
    (folder / "kernel.json").write_text('{"argv": ["sh"], "language": "planted"}')
    env = {"JUPYTER_PATH": str(tmp_path / "jupyter")}
    with BuiltInCodeExecutor(env=env) as executor:
        assert executor.is_supported_language("planted")
    with BuiltInCodeExecutor(env=env, working_directory=tmp_path) as executor:
        assert "planted" not in executor.get_supported_languages()
        with pytest.raises(UnsupportedLanguageError, match="cells can write"):
            executor.execute("1", "planted")
