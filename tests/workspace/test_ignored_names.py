"""Names that a scan leaves out take no part in its limit."""

import os

from kernelexec.workspace.scan import scan


def test_an_ignored_name_hides_no_other_entry(tmp_path):
    for name in "abcd":
        (tmp_path / name).touch()
    ignored = os.listdir(tmp_path)[:1]
    assert scan(str(tmp_path), 2, ignored=ignored).over_limit
    whole = scan(str(tmp_path), 3, ignored=ignored)
    assert (set(whole.files), whole.over_limit) == (set("abcd") - set(ignored), False)
