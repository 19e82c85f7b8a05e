"""The authorities that the host's environment names."""

import subprocess

import pytest
import trustme

from kernelexec import BuiltInCodeExecutor, KernelStartError, Secret
from network.servers import KEY
from support import printed, told

pytestmark = pytest.mark.isolated

GET = "import requests; requests.get('https://{}').status_code"


@pytest.fixture
def folder(internet, tmp_path, monkeypatch):
    """A folder with the sites' authority and its key, which the host is told to trust."""
    authority = internet.authority
    (tmp_path / "own.pem").write_bytes(authority.private_key_pem.bytes() + authority.cert_pem.bytes())
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path))
    return tmp_path


@pytest.fixture
def session(folder):
    secrets = {"KEY": Secret(KEY, hosts=["api.example.test"])}
    with BuiltInCodeExecutor(network=["api.example.test", "a.wild.test"], secrets=secrets, preload=[]) as executor:
        yield executor.session("s")


@pytest.fixture
def hashed(folder):
    subprocess.run(["openssl", "rehash", folder], check=True)
    (folder / "0123abcd.0").symlink_to("gone.pem")
    trustme.CA().cert_pem.write_to_path(folder / "not hashed.pem")


def test_a_folder_is_trusted_as_openssl_would_and_its_keys_stay_outside(hashed, session):
    assert [printed(session, GET.format(host)) for host in ("a.wild.test", "api.example.test")] == ["200"] * 2
    given = printed(session, "import os; print(open(os.environ['SSL_CERT_FILE']).read())")
    assert given.count("BEGIN CERTIFICATE") == given.count("BEGIN") == 2


def test_a_folder_with_no_hashed_names_trusts_nothing_and_says_so(session, caplog):
    assert session.run(GET.format("a.wild.test")).error.name == "SSLError"
    assert "certificate" in told(session.run(GET.format("api.example.test")), "network")
    assert "openssl rehash" in "".join(each.message for when in ("setup", "call") for each in caplog.get_records(when))


def test_a_path_that_is_missing_is_named(folder, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(folder / "missing"))
    with (
        pytest.raises(KernelStartError, match=r"missing.*REQUESTS_CA_BUNDLE"),
        BuiltInCodeExecutor(network=["a.wild.test"], preload=[]) as executor,
    ):
        executor.session("s").run("1")
