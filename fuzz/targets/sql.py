"""SQL scripts: statements stand at their lines, and a script that DuckDB parses is divided as DuckDB divides it."""

import duckdb

from fuzz import mutation
from fuzz.targets import Target
from kernelexec_kernel.libraries.duckdb import script

# Statements are only parsed, but parsing a PRAGMA or an IMPORT may read a file or fetch an extension.
_OFF = ("enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions")
_database = duckdb.connect(config=dict.fromkeys(_OFF, False))


def check(data: bytes) -> bool:
    code = data.decode(errors="replace")
    statements, lines = list(script.split(code)), code.split("\n")
    for text, line in statements:
        assert text.partition("\n")[0] in lines[line - 1]
    # DuckDB stops reading at a NUL.
    expected = None if "\0" in code else _kinds(code)
    if expected is None:
        return False
    each = [_kinds(text) for text, _ in statements]
    assert None not in each
    assert [kind for kinds in each for kind in kinds or ()] == expected
    assert all(
        len(kinds or ()) <= 1 or "pivot" in text.lower() for kinds, (text, _) in zip(each, statements, strict=True)
    )
    return True


def _kinds(code: str) -> list[duckdb.StatementType] | None:
    try:
        return [statement.type for statement in _database.extract_statements(code)]
    except (duckdb.Error, UnicodeDecodeError):
        return None


def seeds() -> list[bytes]:
    return [
        b"SELECT 'a;''b' AS \"c;\"\"d\"; -- e;\nSELECT 2",
        b"/* a; /* b; */ c; */ CREATE TABLE t (a$b INT);;\nFROM t",
        b"SELECT $$;$$, $tag$ $$; $tag$, E'\\';', $1; SELECT 1e3",
    ]


TARGET = Target(
    check,
    seeds,
    mutation.splicing(";", "'", '"', "$$", "$a$", "$", "--", "/*", "*/", "\n", "\r", "\\", "e", " ", "1", ";SELECT "),
)
