import ssl
import types
import uuid

import pytest
import trustme

from kernelexec import BuiltInCodeExecutor, Secret
from kernelexec.network import rules
from network.servers import KEY, serving


@pytest.fixture(scope="session")
def internet(tmp_path_factory):
    """Sites at ports 80 and 443 of the names in `hosts`, with an authority that the host trusts."""
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("*.example.test", "*.wild.test", "proxied.test").configure_cert(tls)
    authority.cert_pem.write_to_path(trusted := tmp_path_factory.mktemp("ca") / "ca.pem")
    sites = types.SimpleNamespace(seen=[], files={"/t.csv": b"a\n42\n"})
    with pytest.MonkeyPatch.context() as patch, serving(80, **vars(sites)), serving(443, tls=tls, **vars(sites)):
        patch.setenv("SSL_CERT_FILE", str(trusted))
        patch.setattr(rules, "is_public", lambda address: str(address).startswith("127.0.8."))
        yield types.SimpleNamespace(authority=authority, **vars(sites))


@pytest.fixture
def seen(internet):
    internet.seen.clear()
    return internet.seen


@pytest.fixture(scope="session")
def audited():
    return []


@pytest.fixture(scope="session")
def listed(internet, audited):
    """Only the first host gets the secret, so connections to the others are carried unread."""
    network = ["API.example.test.", "other.example.test", "*.wild.test", "wrong-certificate.test"]
    secrets = {"KEY": Secret(KEY + "\r\n", hosts=["api.example.test", "wrong-certificate.test"])}
    with BuiltInCodeExecutor(network=network, secrets=secrets, on_audit=audited.append, preload=[]) as executor:
        yield executor


@pytest.fixture
def inside(listed):
    with listed.session(uuid.uuid4().hex) as session:
        session.run("import base64, os, socket, ssl, urllib.request\nimport requests\nKEY = os.environ['KEY']")
        yield session
