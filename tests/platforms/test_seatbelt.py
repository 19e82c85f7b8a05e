"""The rules that macOS gets, as text. Only a Mac can show what it makes of them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelexec_kernel.sandbox import seatbelt


@pytest.mark.parametrize("network", [False, True])
def test_names_can_be_looked_up_only_with_the_network_on(network):
    rules = seatbelt.profile([("/work", True)], "/own", network=network).splitlines()
    outbound = [rule for rule in rules if "network-outbound" in rule and '"/own"' not in rule]
    assert rules[1] == "(deny default)" and [seatbelt.NAME_SERVER in rule for rule in outbound] == [True] * network
    denied = re.fullmatch(r'\(deny mach-lookup \(global-name-regex #"(.*)"\)\)', rules[-1])[1]
    assert bool(re.match(denied, "com.apple.dnssd.service")) != network
    assert re.match(denied, "com.apple.securityd")


def test_a_path_stays_text_and_is_writable_only_if_granted_so():
    rules = seatbelt.profile([('/a") (subpath "/\\', False), ("/b", True)], "/own", network=False).splitlines()
    assert r'(allow file-read* file-map-executable file-ioctl (subpath "/a\") (subpath \"/\\"))' in rules
    assert '(allow file-read* file-map-executable file-ioctl file-write* (subpath "/b"))' in rules


@pytest.fixture
def homebrew(tmp_path):
    """A prefix with the files of Homebrew's `openssl@3` and `ca-certificates`, and some of a user's own."""
    etc = tmp_path / "home[brew]/etc"
    for name in ("openssl@3/openssl.cnf", "openssl@3/private/key.pem", "ca-certificates/cert.pem", "my.cnf"):
        (etc / name).parent.mkdir(parents=True, exist_ok=True)
        (etc / name).write_text("# Some text.\n")
    (etc / "openssl@3/cert.pem").symlink_to("../ca-certificates/cert.pem")
    return etc.parent.resolve()


def test_homebrews_openssl_settings_are_readable_and_its_keys_are_not(homebrew):
    grants = [(path, False) for path in seatbelt.openssl_settings(str(homebrew))]
    rules = seatbelt.profile(grants, "/own", network=False)
    readable = re.findall(rf'file-read\* .*\(subpath "{re.escape(str(homebrew))}/etc/(.*)"', rules)
    assert readable == ["openssl@3/openssl.cnf", "openssl@3/cert.pem", "ca-certificates/cert.pem", "openssl@3/certs"]


CONFINED_NODE = """
import os, sys
from kernelexec_kernel.sandbox import nono
node, settings, *readable = sys.argv[1:]
nono.apply([(path, False) for path in readable if os.path.exists(path)], network=False)
os.execve(node, [node, "-p", "6 * 7"], {"OPENSSL_CONF": settings})
"""


@pytest.mark.linux("nono stands in for Seatbelt")
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_node_starts_only_if_it_may_read_those_settings(homebrew):
    def run(*granted):
        command = [sys.executable, "-c", CONFINED_NODE, node, homebrew / "etc/openssl@3/openssl.cnf", *system, *granted]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd="/")

    pytest.importorskip("nono_py")
    node = Path(shutil.which("node")).resolve()
    system = ["/usr", "/lib", "/lib64", "/proc", "/dev/null", node.parent.parent]
    assert "OpenSSL configuration error" in run().stderr
    assert run(*seatbelt.openssl_settings(str(homebrew))).stdout == "42\n"
