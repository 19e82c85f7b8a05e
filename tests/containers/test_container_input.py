"""Mistakes are named, with the fix, before any session starts."""

import socket

import pytest

from kernelexec import ContainerCodeExecutor, KernelStartError, OptionError, SandboxError
from kernelexec.platforms.container.options import ContainerOptions
from support import cases


@pytest.mark.parametrize(
    ("options", "message"),
    cases(
        size=({"docker_config": {"memory_limit": "lots"}}, "memory_limit='lots' should be a size"),
        no_unit=({"docker_config": {"memory_limit": 512}}, "512 bytes"),
        cores=({"docker_config": {"cpu_limit": "nan"}}, "cpu_limit='nan'"),
        network=({"docker_config": {"network_mode": True}}, "network_mode=True"),
        not_a_dict=({"docker_config": "512m"}, "should be a dict"),
        reserved=({"docker_config": {"tty": True}}, "tty cannot be set"),
        two_names=({"docker_config": {"memory_limit": "1g", "mem_limit": "2g"}}, "only one"),
        two_limits=({"docker_config": {"memory_limit": "1g"}, "max_memory": 100}, "max_memory is also set"),
        two_networks=({"docker_config": {"network_mode": "host"}, "network": False}, "network is also set"),
        disk=({"max_disk": 10}, "max_disk cannot be used"),
        isolation=({"isolation": "landlock"}, "isolation cannot be used"),
        image=({"container_image": "a b"}, "container_image"),
    ),
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(OptionError, match=message):
        ContainerCodeExecutor(**{"container_image": "kernelexec-test"} | options)


@pytest.mark.parametrize("size", ["512m", "512M", " 512 MB ", "512MiB", "0.5g", 2**29])
def test_sizes_are_read_as_people_write_them(size):
    assert ContainerOptions.check(container_image="x", docker_config={"memory_limit": size}).memory_cap == 2**29


def test_no_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    with pytest.raises(SandboxError, match=r"none\.sock.*Start Docker"):
        ContainerCodeExecutor("kernelexec-test")


def test_an_engine_that_may_be_elsewhere_is_not_contacted(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(SandboxError, match="on this machine"):
            ContainerCodeExecutor("kernelexec-test")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    cases(
        no_image=({"container_image": "kernelexec-test-absent"}, "no image.*pull kernelexec-test-absent"),
        no_python=({"container_image": "kernelexec-test-nopython"}, "no working Python on its PATH"),
        other_python=({"python": "/no/python"}, "no working Python at '/no/python'"),
        misspelt=({"docker_config": {"memory_limt": "1g"}}, "did you mean 'memory_limit'"),
        wrong_type=({"docker_config": {"pids_limit": "many"}}, "pids_limit"),
        everything=({"mounts": ["/"]}, "cannot be exposed"),
    ),
)
def test_what_only_the_engine_knows_is_named_too(container_engine, options, message):
    with pytest.raises(OptionError, match=message):
        ContainerCodeExecutor(**{"container_image": "kernelexec-test"} | options)


@pytest.mark.slow
def test_the_engines_refusal_is_passed_on(contained):
    with pytest.raises(KernelStartError, match="could not start"), contained({"cpuset_cpus": "x"}) as executor:
        executor.execute("1")
