import base64

import pytest

from kernelexec import CodeExecutorContext
from support import picture, printed, run_ok


def changes(session, code, **options):
    return {file.path: file.change for file in run_ok(session, code, **options).files}


def test_each_cell_reports_its_own_changes(session):
    assert changes(session, "!mkdir d; echo 1 > d/a; echo 1 > b") == {"d/a": "created", "b": "created"}
    assert changes(session, "!echo 2 > d/a; mv b c") == {"d/a": "modified", "b": "deleted", "c": "created"}
    assert changes(session, "!cat c; touch brief; rm brief") == {}


def test_a_file_comes_with_its_content_unless_it_is_large(session):
    result = session.run("!printf a,b > résumé.csv; head -c 6000000 /dev/zero > large; false")
    large, small = sorted(result.files, key=lambda file: file.path)
    assert (small.path, small.mime_type, base64.b64decode(small.data)) == ("résumé.csv", "text/csv", b"a,b")
    assert (large.size, large.data) == (6_000_000, None)
    assert session.read_file("large") == bytes(6_000_000)


def test_the_callers_files_arrive_and_are_not_echoed(session):
    session.write_file("in/a.txt", "é\r\n")
    result = run_ok(session, "open('in/a.txt', 'rb').read()", input_files={"b.png": picture()})
    assert (result.output, result.files, result.images) == ("b'\\xc3\\xa9\\r\\n'\n", [], [])
    assert sorted(file.path for file in session.list_files()) == ["b.png", "in/a.txt"]


def test_paths_stay_relative_to_the_workspace_after_chdir(session):
    run_ok(session, "import os\nos.mkdir('d'); os.chdir('d')")
    assert changes(session, "!touch a") == {"d/a": "created"}


def test_a_callers_directory_is_made_used_and_kept(executor, context, tmp_path):
    context = CodeExecutorContext(context.session_id, working_directory=tmp_path / "my work")
    executor.execute("!echo 1 > a", context=context)
    executor.manager.delete(context.session_id)
    assert (tmp_path / "my work" / "a").read_text() == "1\n"


@pytest.mark.slow
def test_a_huge_directory_says_that_tracking_was_cut_short(executor, session, tmp_path):
    for number in range(11_000):
        (tmp_path / str(number)).touch()
    result = executor.execute("1", context=CodeExecutorContext(session.session_id, working_directory=tmp_path))
    assert result["files"] == [] and "tracking" in " ".join(result["notices"]).lower()
    assert printed(session, "import os\nlen(os.listdir())") == "11000"
