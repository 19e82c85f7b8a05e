"""The rules that macOS gets, as text. Only a Mac can show what it makes of them."""

import re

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
