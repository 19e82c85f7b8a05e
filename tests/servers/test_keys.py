"""The bounds on idempotency keys, and their record on disk."""

import pytest

from kernelexec.servers.http.native import keys as keys_module
from kernelexec.servers.http.native.calls import Call
from kernelexec.servers.http.native.keys import Keys
from kernelexec.servers.http.refusals import Refusal


def use(keys, names):
    for key in names:
        call = Call(has_key=True)
        keys.claim(key, f"request {key}", call)
        call.finish(b"123456")
        keys.keep(key, 6)


def known(keys):
    return "".join(key for key in "abcdefghij" if keys.find(key))


def test_replies_and_keys_are_bounded(monkeypatch):
    monkeypatch.setattr(keys_module, "MAX_REPLY_BYTES", 10)
    monkeypatch.setattr(keys_module, "MAX_KEYS", 2)
    keys = Keys(None)
    use(keys, "abc")
    assert known(keys) == "bc"
    assert keys.find("c").call.reply() == b"123456"
    with pytest.raises(Refusal, match="no longer kept"):
        keys.find("b").call.reply()


def test_keys_are_read_back_past_a_torn_line_until_they_are_old(tmp_path, monkeypatch):
    file = tmp_path / "keys" / "scope.log"
    keys = Keys(file)
    use(keys, "a")
    for running in "bc":
        keys.claim(running, "request", Call(has_key=True))
    keys.free("c")
    file.write_bytes(file.read_bytes() + b'\n[1.5, "\xff')
    use(keys, "d")
    again = Keys(file)
    assert (known(again), again.find("a").fingerprint) == ("abd", "request a")
    with pytest.raises(Refusal, match="has restarted"):
        again.find("b").call.reply()
    monkeypatch.setattr(keys_module, "KEY_SECONDS", 0)
    assert known(Keys(file)) == ""


def test_the_record_is_bounded_across_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(keys_module, "MAX_KEYS", 2)
    for key in "abcdefghi":
        use(Keys(tmp_path / "scope.log"), key)
    assert known(Keys(tmp_path / "scope.log")) == "hi"
    assert sum(file.read_text().count("\n") for file in tmp_path.iterdir()) == 5


def test_a_record_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "keys").touch()
    keys = Keys(tmp_path / "keys" / "scope.log")
    use(keys, "a")
    assert known(keys) == "a"
    assert "will not outlast a restart" in caplog.text
