"""A woken session answers as its untouched twin does, or a notice names the difference."""

import json
import uuid

import pytest

from support import run_ok

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def saving_executor(make_executor, tmp_path_factory):
    with make_executor(state_dir=tmp_path_factory.mktemp("state"), timeout=30) as executor:
        yield executor


@pytest.fixture
def wake(saving_executor):
    """Checks that a woken session and its twin give one answer. Returns that and the woken one's notices."""

    def compare(language, setup, question):
        with saving_executor.session(uuid.uuid4().hex) as woken, saving_executor.session(uuid.uuid4().hex) as twin:
            for each in (woken, twin):
                run_ok(each, setup, language=language)
            woken.hibernate()
            result, expected = (run_ok(each, question, language=language) for each in (woken, twin))
        answers = [
            each.stdout + each.stderr + json.dumps([d.data for d in each.displays]) for each in (result, expected)
        ]
        assert answers[0] == answers[1]
        return answers[0], " ".join(result.notices)

    return compare


def test_bash_keeps_its_traps_limits_and_counters(wake):
    setup = r"""trap 'echo "it'\''s
trap -- bad"' ERR; trap 'echo r' RETURN; trap 'echo s' INT QUIT WINCH USR1 RTMIN+1; trap '' TSTP; trap - HUP
ulimit -Sn 200; ulimit -f 100000; set -- -a -b; getopts ab option; SECONDS=100000; enable -n test"""
    question = """false; trap -p; kill -WINCH $$; ulimit -Sa; ulimit -Ha
getopts ab option; echo "$option $((SECONDS / 1000)) $(type -t test)" """
    answer, notices = wake("bash", setup, question)
    assert "s\n" in answer
    assert "b 100 file" in answer
    assert not notices


@pytest.mark.parametrize("taken", [1, 3, 4])
def test_bash_keeps_its_place_in_a_group_of_options(wake, taken):
    setup = f"set -u -- -a -bcd -e; for _ in {{1..{taken}}}; do getopts abcde option; done"
    answer, notices = wake("bash", setup, 'while getopts abcde option; do printf %s "$option"; done')
    assert answer.startswith("abcde"[taken:] + "[")
    assert not notices


def test_what_bash_traps_and_traces_print_is_not_saved(wake):
    setup = """n=1; f() { echo $n; }; trap 'echo c' CHLD
set -T; trap 'echo d' DEBUG; trap 'echo r' RETURN; BASH_XTRACEFD=1; set -x"""
    answer, notices = wake("bash", setup, "f; builtin trap -p DEBUG CHLD")
    assert "echo 1" in answer
    assert not notices


def test_bash_names_open_descriptors(wake):
    _, notices = wake("bash", "exec 3>log 4<log {named}>>log 5>closed; exec 5>&-; cat <(:)", ":")
    assert notices.count("<descriptor") == 3
    assert all(f"<descriptor {each}>" in notices for each in (3, 4))


def test_javascript_keeps_its_settings(wake, javascript):
    setup = """process.umask(0o077); Error.stackTraceLimit = 3
Object.assign(require('util').inspect.defaultOptions, {depth: 0, maxArrayLength: null, sorted: () => 0}); 0"""
    answer, notices = wake("js", setup, "console.log(process.umask(), Error.stackTraceLimit, {a: {b: 1}})")
    assert "63 3 { a: [Object] }" in answer
    assert "`util.inspect.defaultOptions.sorted`" in notices


def test_sql_keeps_what_belongs_to_the_connection(wake):
    setup = """CREATE TABLE t AS SELECT 1 a; CREATE TEMP SEQUENCE s; CREATE TEMP TYPE mood AS ENUM ('ok');
    CREATE TEMP TABLE scratch(id INT PRIMARY KEY DEFAULT nextval('s'), m mood); INSERT INTO scratch(m) VALUES ('ok');
    CREATE TEMP VIEW inner_view AS SELECT 0 a; CREATE TEMP VIEW outer_view AS FROM inner_view, scratch;
    CREATE OR REPLACE TEMP VIEW inner_view AS FROM t;
    CREATE TEMP MACRO plus(x, y := 3) AS x + y; CREATE TEMP MACRO IF NOT EXISTS plus(x) AS 0;
    CREATE TEMP MACRO dropped() AS 1; DROP MACRO dropped; CREATE TEMP MACRO one() AS TABLE SELECT 1 b;
    SET VARIABLE v = {'k': ['it''s, ', NULL, 'NULL']}; SET VARIABLE nothing = NULL; SET TimeZone = 'Asia/Tokyo';
    CREATE SCHEMA other; USE other; CREATE TABLE u AS SELECT 5 c; CREATE TEMP VIEW later AS FROM u;
    PREPARE p AS SELECT $1 + 1; ATTACH 'more.db'; CREATE TABLE more.m AS SELECT 6"""
    question = """INSERT INTO scratch(m) VALUES ('ok'); SELECT plus(a), 'ok'::mood, * FROM outer_view, one(), later;
    FROM duckdb_variables() ORDER BY 1; SELECT current_setting('TimeZone'), current_schema(); EXECUTE p(1);
    FROM more.m;
    SELECT table_name FROM duckdb_tables() ORDER BY 1; SELECT function_name FROM duckdb_functions() WHERE NOT internal
    ORDER BY 1"""
    answer, notices = wake("sql", setup, question)
    assert "Asia/Tokyo" in answer
    assert not notices


def test_sql_names_what_it_cannot_restore(wake):
    setup = """CREATE TABLE t(a INT); PREPARE broken AS FROM t; DROP TABLE t; CREATE TEMP VIEW fine AS SELECT 1;
    CREATE SECRET hidden(TYPE http, BEARER_TOKEN 'x'); BEGIN"""
    _, notices = wake("sql", setup, "FROM fine")
    assert all(f"`{name}`" in notices for name in ("broken", "hidden", "<open transaction>"))


def test_sql_names_a_seed(wake):
    _, notices = wake("sql", "SELECT SetSeed (0.5)", "SELECT 1")
    assert "`<setseed>`" in notices
