import asyncio
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelexec import BuiltInCodeExecutor, OptionError, PackageError
from kernelexec.session.packages import installer
from support import told

pytestmark = pytest.mark.slow


def test_a_package_reaches_one_session_its_children_and_its_next_kernel(session, other_session, index):
    index.add("alpha", requires=["numpy", "beta; extra == 'more'", "absent; python_version < '3'"])
    index.add("beta")
    session.install("Alpha[more] >= 1")
    code = "import alpha, beta\n!alpha-tool\n!python -c 'import beta; beta.main()'"
    assert session.run(code).stdout == "ran 1.0\n" * 2
    assert "/numpy/" not in index.requests
    assert other_session.run("import alpha").error.name == "ModuleNotFoundError"
    session.restart()
    assert session.run(code).stdout == "ran 1.0\n" * 2


@pytest.mark.executors("namespaces")
def test_replacing_an_imported_package_says_so(executor, session, index):
    index.add("alpha", files={"alpha/old.py": ""})
    index.add("alpha", "2.0")
    session.install("alpha<2")
    session.run("import alpha.old")
    asyncio.run(executor.async_session(session.session_id).install(["alpha==2.0"]))
    assert told(session.run("pass"), "packages")
    session.restart()
    result = session.run("import alpha; alpha.main()\nimport alpha.old")
    assert (result.stdout, result.error.name) == ("ran 2.0\n", "ModuleNotFoundError")


@pytest.mark.executors("namespaces")
def test_the_preloaded_stack_is_never_shadowed(session, index):
    with pytest.raises(PackageError, match="already imported numpy"):
        session.install("numpy==1.0")
    index.add("alpha", requires=["numpy"])
    index.add("alpha", "2.0", requires=["numpy>=99"])
    session.install("alpha")
    assert session.run("import alpha; alpha.main()").stdout == "ran 1.0\n"


@pytest.mark.executors("namespaces")
def test_the_host_builds_nothing(session, index, tmp_path):
    (tmp_path / "setup.py").write_text(f"open({str(tmp_path / 'built')!r}, 'w')")
    (tmp_path / "source").mkdir()
    with tarfile.open(tmp_path / "source/source-1.0.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "setup.py", "source-1.0/setup.py")
    index.add("alpha", requires=[f"source @ {index.url}source/source-1.0.tar.gz"])
    with pytest.raises(PackageError, match="by URL"):
        session.install("alpha")
    with pytest.raises(PackageError, match="No matching distribution"):
        session.install("source")
    assert not any(path.endswith(".tar.gz") for path in index.requests)
    assert not (tmp_path / "built").exists()


@pytest.mark.executors("namespaces")
def test_a_wheel_stays_in_its_folder(session, index):
    index.add("alpha", files={"../outside.py": ""})
    with pytest.raises(PackageError, match="leaves its folder"):
        session.install("alpha")


@pytest.mark.parametrize(
    "text", ["", "-e.", "--pre", "./x", "a/b", "x.whl", "X.ZIP[a]", "x==1.zip", "x @ file:///x", "a\nb", "a b", None]
)
def test_only_plain_requirements_are_taken(session, index, text):
    with pytest.raises(OptionError, match="plain requirement"):
        session.install([text])
    with pytest.raises(OptionError, match="plain requirement"):
        BuiltInCodeExecutor(packages=[text])
    assert not index.requests


@pytest.mark.executors("namespaces")
def test_a_fetch_blocks_nobody_and_can_be_stopped(session, other_session, index, monkeypatch):
    with ThreadPoolExecutor() as threads:
        fetch = threads.submit(session.install, "stalls")
        assert index.stalled.wait(60)
        assert other_session.run("print(1)").stdout == "1\n"
        assert session.interrupt()
        with pytest.raises(PackageError, match="interrupted"):
            fetch.result()
    monkeypatch.setattr(installer, "FETCH_SECONDS", 0.1)
    with pytest.raises(PackageError, match="limit"):
        session.install("stalls")


def test_an_executors_packages_are_one_compiled_and_read_only_copy(index, isolation):
    index.add("alpha")
    code = "import alpha, os; print(os.stat(alpha.__file__).st_ino, os.path.exists(alpha.__spec__.cached))"
    with BuiltInCodeExecutor(packages=["alpha"], isolation=isolation) as executor:
        assert "alpha" in executor.tool_definition().description
        assert executor.execute("alpha-tool", "bash")["output"] == "ran 1.0\n"
        (output,) = {executor.session(name).run(code).stdout for name in "ab"}
        assert output.endswith(" True\n")
        assert executor.session("a").run("open(alpha.__file__, 'a')").status == "error"
    assert sum(path.endswith(".whl") for path in index.requests) == 1


def test_an_executors_packages_are_tried_again_and_a_session_can_replace_them(index, isolation):
    with BuiltInCodeExecutor(["alpha"], packages=["alpha<2"], isolation=isolation) as executor:
        with pytest.raises(PackageError, match="No matching distribution"):
            executor.session("a").run("1")
        index.add("alpha")
        index.add("alpha", "2.0")
        executor.session("a").install("alpha==2.0")
        outputs = [executor.session(name).run("import alpha; alpha.main()").stdout for name in "ab"]
    assert outputs == ["ran 2.0\n", "ran 1.0\n"]


def test_a_saved_session_finds_the_packages_of_the_executor_that_wakes_it(index, isolation, tmp_path):
    index.add("alpha")
    for code in ("import alpha, os; os.environ['PYTHONPATH'] += ':/x'", "!alpha-tool\nalpha.main()"):
        with BuiltInCodeExecutor(packages=["alpha"], isolation=isolation, state_dir=tmp_path / "state") as executor:
            result = executor.session("a").run(code)
    assert result.stdout == "ran 1.0\n" * 2


@pytest.mark.executors("namespaces")
def test_the_host_names_a_local_wheel(session, index, tmp_path):
    index.add("alpha", requires=["beta"])
    index.add("beta")
    wheel = (index.folder / "alpha/alpha-1.0-py3-none-any.whl").rename(tmp_path / "alpha-1.0-py3-none-any.whl")
    with pytest.raises(OptionError, match="Path"):  # A string may be a model's.
        session.install(str(wheel))
    session.install(wheel)
    assert session.run("import alpha, beta").status == "ok"
    with BuiltInCodeExecutor(packages=[str(wheel)]) as executor:
        assert executor.execute("import alpha, beta")["status"] == "ok"


@pytest.mark.executors("namespaces")
def test_a_conflict_is_searched_around(session, index):
    for version in ("1.0", "2.0"):
        index.add("alpha", version, requires=[f"shared=={version}"])
        index.add("shared", version)
    index.add("beta", requires=["shared<2"])
    with pytest.raises(PackageError, match="No versions fit together"):
        session.install(["alpha>=2", "beta"])
    session.install(["alpha", "beta"])
    assert session.run("import alpha, shared; alpha.version, shared.version").output == "('1.0', '1.0')\n"


def test_pip_installs_into_the_session_only_with_a_network(index, isolation):
    commands = {"alpha": "%pip install alpha>=1", "beta": "!pip install beta", "gamma": "!python -m pip install gamma"}
    with BuiltInCodeExecutor(isolation=isolation, env=index.env) as executor:
        for name, command in commands.items():
            index.add(name)
            assert "session.install" in executor.session("a").run(f"{command}\nimport {name}").error.value
    assert not index.requests
    with BuiltInCodeExecutor(isolation=isolation, env=index.env, network=True) as executor:
        for name, command in commands.items():
            result = executor.session("a").run(f"{command}\nimport {name}; {name}.main()\n!{name}-tool")
            assert result.stdout.endswith("ran 1.0\n" * 2), result
        assert executor.session("a").list_files() == []
        assert executor.session("b").run("import alpha").error.name == "ModuleNotFoundError"


def test_a_failed_pip_install_is_an_error(session, index):
    result = session.run("%pip install absent\nprint('went on')", env=index.env)
    assert result.error.name == "CommandFailed"
    assert "No matching distribution" in result.stderr
    assert "restart" not in result.stdout
    assert "went on" not in result.stdout


def test_an_executors_packages_are_preloaded_inside_the_sandbox(index, isolation):
    source = "import os, time\nwhen, where = time.time(), os.getcwd()"
    index.add("alpha", files={"alpha/__init__.py": source, "alpha-1.0.dist-info/RECORD": "alpha/__init__.py,,"})
    with BuiltInCodeExecutor(packages=["alpha"], isolation=isolation) as executor:
        executor.manager.warm_up()
        code = "import os, time; now = time.time()\nimport alpha; alpha.when < now, alpha.where == os.getcwd()"
        assert executor.session("a").run(code).output == "(True, True)\n"
