import json

import pytest

from kernelexec import KernelExecError
from kernelexec.cli import sources

CODE = "print('café')\n"
NOTEBOOK = json.dumps(
    {
        "cells": [
            {"cell_type": "markdown", "source": "# Title"},
            {"cell_type": "code", "source": ["print(", "'café')\n"]},
            {"cell_type": "code", "source": ""},
            {"cell_type": "code", "source": "never", "metadata": {"tags": ["skip-execution"]}},
        ],
        "nbformat": 4,
    },
    ensure_ascii=False,
)


def read(tmp_path, name, content, language=None):
    (tmp_path / name).write_bytes(content)
    return sources.from_file(str(tmp_path / name), language)


def test_markers_give_titles_and_lines():
    script = "a\n#%%\n\nb\n# %% [Markdown]\n# text\n# %%\n#\xa0%% Last one\nc"
    found = [(cell.code, cell.title, cell.line) for cell in sources._parse_script(script, "python").cells]
    assert found == [("a\n", "", 1), ("b\n", "", 4), ("c", "Last one", 9)]


@pytest.mark.parametrize(
    "first",
    [
        's = """\n# %%\n"""\n',
        "s = '''\\'''\n# %%\n'''\n",
        "s = 'a\\\n# %%'\n",
        's = \'"""\'\n',
        'x = 1  # """\n',
        "!echo it's '''\n",
        "def f():\n    # %%\n    pass\n",
        "print('unclosed\n",
        "a\n# %%time\nb\n#%%timeit -n 1\nc\n# %%R -i x\n# %%pyspark\n",
    ],
)
def test_only_real_markers_split(first):
    assert [cell.code for cell in sources._parse_script(f"{first}# %%\nlast", "python").cells] == [first, "last"]


@pytest.mark.parametrize(
    "title", [" Load the [raw] export", " Load [raw]", " [raw] data", " Notes [md]", "load", "Load"]
)
def test_code_under_a_title_runs_whatever_the_title_says(title):
    assert [cell.code for cell in sources._parse_script(f"a\n#%%{title}\nb", "python").cells] == ["a\n", "b"]


def test_prose_is_skipped_and_anything_else_under_its_label_is_reported():
    script = '# %% Intro [markdown] tags=["a"]\n# text\n# %% [md]\n"""\ntext\n"""\n# %% [raw]\nx = 1\n'
    program = sources._parse_script(script, "python")
    assert program.cells == []
    assert program.notices == ["The [raw] cell at line 7 was not run, though it is not all comments."]


def test_a_scripts_tags():
    script = '# %% tags=["a", "raises-exception"]\na\n# %% tags=["skip-execution"]\nb\n# %% raises-exception\nc'
    cells = sources._parse_script(script, "python").cells
    assert [(cell.code, cell.may_raise) for cell in cells] == [("a\n", True), ("c", False)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("a.py", f"# %%\n{CODE}"), ("A.IPYNB", NOTEBOOK), ("a.txt", NOTEBOOK)])
def test_files_as_editors_save_them(tmp_path, name, text, newline, encoding):
    program = read(tmp_path, name, text.replace("\n", newline).encode(encoding))
    assert [cell.code for cell in program.cells] == [CODE]


@pytest.mark.parametrize(
    ("name", "given", "language", "count"),
    [
        ("a.SQL", None, "sql", 1),
        ("a.sh", None, "bash", 1),
        ("a.R", None, "r", 1),
        ("a", None, "python", 2),
        ("a.js", "Py", "Py", 2),
        ("a.py", "bash", "bash", 1),
    ],
)
def test_the_extension_gives_the_language_and_only_python_is_divided(tmp_path, name, given, language, count):
    program = read(tmp_path, name, b"cat <<END\n# %%\nEND\n", given)
    assert (program.language, len(program.cells)) == (language, count)


def test_a_notebook_is_known_whatever_its_first_key(tmp_path):
    program = read(tmp_path, "a.json", ('{"nbformat_minor": 5, ' + NOTEBOOK[1:]).encode())
    assert [cell.code for cell in program.cells] == [CODE]


def test_coding_line(tmp_path):
    program = read(tmp_path, "a.py", f"# -*- coding: latin-1 -*- é\n{CODE}".encode("latin-1"))
    assert program.cells[0].code.endswith(CODE)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.py", f"\n{CODE}".encode("latin-1"), "not valid UTF-8 .byte 0xE9 on line 2"),
        ("a.py", CODE.encode("utf-16-le"), "UTF-16 with no byte order mark"),
        ("a.py", b"1\n2\0", "NUL byte on line 2"),
        ("a.py", b"# coding: klingon\n", "unknown encoding: klingon"),
        ("a.py", b"# coding: hex\n", "not a text encoding"),
        ("a.py", b"# coding: undefined\n", "coding line that cannot be used"),
        ("a.py", b"\xef\xbb\xbf1\n2\n\xe9", "byte 0xE9 on line 3"),
        ("a.ipynb", b'{"cells": [], "metadata": {"kernelspec": {"language": [3]}}}', r"language as \[3\]"),
        ("a.ipynb", b'{"cells": [{"cell_type": "Code"}]}', "not 'Code'"),
        ("a.ipynb", b'{"cells": [', "JSON is invalid .*line 1"),
        ("a.ipynb", b"[1]", 'no "cells" list'),
        ("a.ipynb", b'{"worksheets": []}', "format 3"),
        ("a.ipynb", b'{"cells": [1]}', "entry 1 .*cell_type"),
        ("a.ipynb", b'{"cells": [{"cell_type": "code", "source": [1]}]}', 'no "source" text'),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, cause):
    with pytest.raises(KernelExecError, match=cause):
        read(tmp_path, name, content)
