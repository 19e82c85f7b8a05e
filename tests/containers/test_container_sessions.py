"""What is particular to sessions in containers. The rest is in tests/contract."""

import contextlib
import functools
import http.server
import os
import pickle
import subprocess
import sys
import threading
import uuid
import zipfile

import pandas as pd
import pytest
from docker import APIClient
from docker.errors import APIError

from kernelexec import (
    ContainerCodeExecutor,
    Mount,
    SandboxError,
    UndoError,
    UnsupportedLanguageError,
    executor_from_env,
)
from support import printed, run_manuals_example, run_ok, running, wait_until

pytestmark = pytest.mark.slow

HOST = """
import pickle, sys
make_executor, config = pickle.load(sys.stdin.buffer)
executor = make_executor(config)
executor.manager.warm_up()
executor.session("s").run("print(flush=True)\\nwhile True: pass", on_stdout=lambda _: print("busy", flush=True))
"""


@pytest.fixture
def mark():
    return {"test": uuid.uuid4().hex}


@pytest.fixture
def marked(engine, mark):
    def containers():
        try:
            return engine.api.containers(all=True, filters={"label": f"test={mark['test']}"})
        except APIError as error:
            # Podman 4 fails the whole listing if a container's process ends while it reads that process's cgroup.
            if "no such process" not in str(error):
                raise
            return containers()

    return containers


@pytest.fixture
def wheels(tmp_path):
    with zipfile.ZipFile(tmp_path / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "answer = 42")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    return tmp_path


def own_container(engine, session):
    return engine.containers.get(printed(session, "import socket; print(socket.gethostname())"))


def test_the_defaults_confine(contained, engine, tmp_path):
    with contained(working_directory=tmp_path, env={"TOKEN": "a-secret"}) as executor:
        session = executor.session("s")
        status = printed(session, "print(open('/proc/self/status').read())")
        fields = dict(line.partition(":\t")[::2] for line in status.splitlines())
        assert {int(fields[name], 16) for name in ("CapEff", "CapPrm", "CapAmb")} == {0}
        assert fields["NoNewPrivs"] == "1"
        if os.getuid() or "Podman" in str(engine.version()):
            assert "0" not in fields["Uid"].split()
        assert printed(session, "import socket; [name for _, name in socket.if_nameindex()]") == "['lo']"
        assert "Read-only" in session.run("open('/usr/x', 'w')").errors
        assert "no network" in session.run("%pip install humanize").errors
        session.write_file("in/given.txt", "a")
        run_ok(session, "import os; open('in/given.txt', 'a').write(os.environ['TOKEN']); open('in/new', 'w').close()")
        assert (tmp_path / "in/given.txt").read_text() == "aa-secret"
        assert (tmp_path / "in/new").stat().st_uid == os.getuid()
        container = own_container(engine, session)
        assert container.labels["kernelexec"] == "session" and "a-secret" not in str(container.attrs)
        assert container.attrs["HostConfig"]["PidsLimit"] > 0 and container.attrs["HostConfig"]["Memory"] > 0


def test_docker_config_and_mounts_reach_the_container(contained, engine, tmp_path):
    for name in ("read", "write"):
        (tmp_path / name).mkdir()
    config = {"memory_limit": "300m", "cpu_limit": "0.5", "environment": ["A=b=c"], "shm_size": "8m"}
    with contained(config, mounts=[tmp_path / "read", Mount(path=tmp_path / "write", writable=True)]) as executor:
        session = executor.session("s")
        limits = own_container(engine, session).attrs["HostConfig"]
        assert (limits["Memory"], limits["CpuQuota"], limits["ShmSize"]) == (300 * 2**20, 50_000, 8 * 2**20)
        run_ok(session, f"import os; open('{tmp_path}/write/a', 'w').write(os.environ['A'])")
        assert (tmp_path / "write/a").read_text() == "b=c"
        assert "Read-only" in session.run(f"open('{tmp_path}/read/a', 'w')").errors


def test_the_cap_rolls_back_a_cell_and_drops_snapshots_first(contained):
    with contained({"memory_limit": "400m"}) as executor:
        session = executor.session("s")
        run_ok(session, "kept = 1")
        result = session.run("kept = 2; held = [bytearray(b'x') * 2**25 for _ in range(25)]")
        assert (result.status, result.exit_code, result.state) == ("out_of_memory", 137, "rolled_back")
        assert "400 MB (memory_limit)" in result.errors and printed(session, "kept") == "1"
        assert session.run("import os; os.kill(os.getpid(), 9)").status == "crashed"
        # Twice this does not fit, and rewriting it leaves the snapshot with the old copy.
        run_ok(session, "import time; data = bytearray(b'x') * (220 * 2**20)")
        run_ok(session, "for at in range(0, len(data), 2**20): data[at : at + 2**20] = bytes(2**20); time.sleep(0.003)")
        with pytest.raises(UndoError, match="snapshot"):
            session.undo()


def test_a_container_removed_from_outside_loses_state_and_the_session_goes_on(contained, engine):
    with contained() as executor:
        session = executor.session("s")
        run_ok(session, "x = 1; open('kept', 'w').close()")
        container = own_container(engine, session)
        with running(session) as result:
            container.remove(force=True)
            assert (result.result().status, result.result().state) == ("crashed", "lost")
        assert printed(session, "import os; 'x' in dir(), os.listdir()") == "(False, ['kept'])"


def test_closing_leaves_no_container(contained, mark, marked):
    with contained({"labels": mark}) as executor:
        executor.manager.warm_up()
        assert len(marked()) == 2
        run_ok(executor.session("s"), "1")
    assert marked() == []


def test_a_killed_host_leaves_no_container(contained, mark, marked):
    with subprocess.Popen([sys.executable, "-c", HOST], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        try:
            host.stdin.write(pickle.dumps((contained, {"labels": mark})))
            host.stdin.flush()
            assert host.stdout.readline() == b"busy\n"
            wait_until(lambda: [each["State"] for each in marked()] == ["running"] * 3)
        finally:
            host.kill()
    wait_until(lambda: marked() == [])


def test_languages_are_the_images(container_engine, monkeypatch):
    monkeypatch.setenv("SANDBOX_ENV", "docker")
    monkeypatch.setenv("KERNELEXEC_IMAGE", "kernelexec-test")
    with executor_from_env() as executor:
        assert {"python", "javascript", "bash", "sql"} <= set(executor.get_supported_languages())
        session = executor.session("s")
        for language, code in (("js", "6 * 7"), ("bash", "echo $((6 * 7))"), ("sql", "select 6 * 7")):
            assert "42" in printed(session, code, language=language)


def test_an_installed_kernelspec_runs_python(contained):
    with contained(kernel="python3") as executor:
        assert "IPythonKernel" in printed(executor.session("s"), "type(get_ipython().kernel)")


def test_the_command_line_takes_an_image(container_engine):
    flags = ["--executor", "docker", "--image", "kernelexec-test", "-c", "import os; print(os.environ['HOME'])"]
    done = subprocess.run([sys.executable, "-m", "kernelexec", "run", *flags], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "/tmp/home\n"), done.stderr


def test_packages_and_allowed_modules_need_no_network(contained, wheels, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels))
    with contained(packages=["tiny"], allowed_modules=["tiny"]) as executor:
        assert printed(executor.session("s"), "import tiny; tiny.answer") == "42"
        assert executor.session("s").run("import socket").status == "error"


def test_a_root_host_can_name_another_user(contained):
    user = os.getuid() or 1234
    with contained({"user": f"{user}:{user}"}) as executor:
        session = executor.session("s")
        session.set_variable("given", [1])
        assert printed(session, "import os; open('a', 'w').close(); os.stat('a').st_uid") == str(user)
        assert session.get_variable("given") == [1]


def test_pip_installs_for_the_session_when_the_network_is_on(contained, wheels):
    with serving(wheels) as address, contained({"network_mode": "host"}) as executor:
        run_ok(executor.session("s"), f"%pip install --no-index --find-links {address} tiny")
        assert printed(executor.session("s"), "import tiny; tiny.answer") == "42"


@pytest.mark.timeout(900)
def test_a_bare_python_39_image_is_furnished_once_and_runs_a_session(container_engine, tmp_path, capsys):
    frame = pd.DataFrame({"name": ["a", None], "when": pd.to_datetime(["2024-01-01", "2024-02-01"]), "n": [1, 2]})
    with ContainerCodeExecutor("kernelexec-test-py39", state_dir=tmp_path) as executor:
        session = executor.session("s")
        assert printed(session, "import sys; sys.version_info[:2]") == "(3, 9)"
        session.set_variable("frame", frame)
        assert len(run_ok(session, "frame['n'] *= 2; frame.plot.bar(y='n');").images) == 1
        assert session.run("del frame; import os; os._exit(3)").state == "rolled_back"
        assert session.get_variable("frame")["n"].tolist() == [2, 4]
        assert "42" in printed(session, "select 42", language="sql")
        with pytest.raises(UnsupportedLanguageError, match=r"Node\.js.*kernelexec-test-py39"):
            session.run("1", language="js")
    capsys.readouterr()
    with ContainerCodeExecutor("kernelexec-test-py39", state_dir=tmp_path) as executor:
        assert printed(executor.session("s"), "int(frame['n'].sum())") == "6"
    assert capsys.readouterr().err == ""


@contextlib.contextmanager
def serving(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def test_the_manuals_example(container_engine, capsys):
    run_manuals_example("containers.md", {"python:3.12-slim": "kernelexec-test"})
    assert capsys.readouterr().out == "42\n\n"


def test_an_engine_that_discards_the_memory_limit_is_refused(contained, monkeypatch, mark, marked):
    def create_with_a_warning(self, **arguments):
        warning = (
            "Your kernel does not support memory limit capabilities or the cgroup is not mounted. Limitation discarded."
        )
        arguments["host_config"] |= {"Memory": 0, "MemorySwap": 0}
        return create(self, **arguments) | {"Warnings": [warning]}

    create = APIClient.create_container
    monkeypatch.setattr(APIClient, "create_container", create_with_a_warning)
    with (
        pytest.raises(SandboxError, match=r"discarded the memory limit.*Limitation discarded"),
        contained({"labels": mark}, max_memory=200) as executor,
    ):
        executor.session("s").run("1")
    assert not marked()


def test_mounts_need_no_label_under_selinux(contained, engine, monkeypatch, tmp_path):
    monkeypatch.setattr("kernelexec.platforms.container.engine.SELINUX", tmp_path)
    with contained() as executor:
        assert "label=disable" in own_container(engine, executor.session("s")).attrs["HostConfig"]["SecurityOpt"]
