"""JavaScript and TypeScript cells, on the `node` that is first on PATH."""

import dataclasses
import os
import shutil
import signal
import sys
import uuid

import pytest

from kernelexec import BuiltInCodeExecutor, UnsafeLocalCodeExecutor
from kernelexec.errors import UnsupportedLanguageError, VariableError
from kernelexec.kernel.languages import Machine, javascript

pytestmark = [pytest.mark.usefixtures("javascript"), pytest.mark.slow]

SLEEP = "const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));"


@pytest.fixture(scope="module")
def shared(executor):
    with executor.session(uuid.uuid4().hex) as opened:
        yield opened


@pytest.fixture
def js(shared):
    def run(code, language="javascript", **options):
        result = shared.run(code, language=language, **options)
        assert result.state == "kept", result.errors
        return result

    return run


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("const {a, b: [c = 2], ...d} = {a: 1, b: [], e: 3}\nlet u\n;[a, c, d, u]", "[ 1, 2, { e: 3 }, undefined ]"),
        ("class A { static n = 1 }\nnew A().constructor.name", "'A'"),
        ("const early = f(); function f() { return f.name }\nearly", "'f'"),
        ("for (var i = 0; i < 3; i++) if (i) var j = i; else j = 0\nglobalThis.j", "2"),
        ("\ufeffconst v = await Promise.resolve(7)\r\nv // seven", "7"),
        ("{a: 1}", "{ a: 1 }"),
        ("import p, {sep as s} from 'path'; import * as os from 'node:os'; p.sep + s + os.EOL.length", "'//1'"),
        ("(await import('node:path')).sep + require('path').sep", "'//'"),
        ("export const x = 1; export default function g() { return x }; g()", "1"),
        ("(async () => { await null; console.log(1) })(); void Promise.resolve().then(() => console.log(2))", "1\n2"),
        ("setTimeout(() => require('fs').readdir('.', () => console.log('late')), 20)", "late"),
        ("let ticks = 0; const t = setInterval(() => ++ticks > 2 && console.log(clearInterval(t) ?? ticks), 5)", "3"),
        ("void require('child_process').exec('echo hi', (_, text) => console.log(text))", "hi"),
        ("for await (const n of [1, 2]) console.log(n)", "1\n2"),
        ("require('child_process').execSync('node -p process.version').toString().trim() === process.version", "true"),
    ],
)
def test_a_cell_gives_the_same_output_twice(js, code, output):
    for _ in range(2):
        result = js(code)
        assert (result.output.strip(), result.errors) == (output, "")


def test_declarations_persist_and_can_be_replaced(js):
    js("function inner() { return 1 }; const outer = () => inner()")
    assert js("const late = missing()").status == "error"
    assert "not defined" in js("late").errors
    assert js("let late = 2; const inner = () => late; outer()").output.strip() == "2"
    assert "constant" in js("outer = 1").errors


def test_workspace_modules(js, shared):
    shared.write_file("own.mjs", "export default 20")
    shared.write_file("node_modules/pkg/index.js", "exports.n = 11")
    assert js("import own from './own.mjs'; import {n} from 'pkg'; own + n + require('pkg').n").output.strip() == "42"


def test_an_edited_file_is_loaded_again(js, shared):
    shared.write_file("outer.cjs", "module.exports = {n: require('./inner.json')}")
    for n in (1, 22):
        shared.write_file("inner.json", str(n))
        shared.write_file("edited.mjs", f"export default {n}")
        assert js("import edited from './edited.mjs'; edited + require('./outer.cjs').n").output.strip() == str(2 * n)
    assert js("require('./outer.cjs') === require('./outer.cjs')").output.strip() == "true"


def test_a_file_that_only_a_module_imports_is_loaded_again(js, shared):
    shared.write_file("top.mjs", "import a from './a.mjs'; import b from './b.cjs'; export default a + b")
    for n in (1, 22):
        shared.write_file("a.mjs", f"export default {n}")
        shared.write_file("b.cjs", f"module.exports = {n} * require('node:path').sep.length")
        assert js("import top from './top.mjs'; top").output.strip() == str(2 * n)
    assert js("await import('./a.mjs') === await import('./a.mjs')").output.strip() == "true"


def test_an_edited_es_module_is_required_again(js, shared):
    shared.write_file("required.mjs", "export {default} from './inner.mjs'")
    code = "(process.features.require_module ? require('./required.mjs') : await import('./required.mjs')).default"
    for n in (1, 22):
        shared.write_file("inner.mjs", f"export default {n}")
        assert js(code).output.strip() == str(n)


def test_a_cells_own_map_or_object_breaks_nothing(session):
    session.run("class Map { own = 1 }; const Object = 2; function Promise() { return Object }", "js")
    code = "[new Map().own, Promise(), await (await fetch('data:,3')).json()]"
    assert session.run(code, "js").output.strip() == "[ 1, 2, 3 ]"
    assert session.get_variable("Object", language="js") == 2


def test_a_printed_error_has_only_the_cells_frames(js):
    result = js("try { null.x } catch (error) { console.log(error) }")
    assert [line.split(":")[0] for line in result.output.splitlines()] == [
        "TypeError",
        f"    at <cell-{result.execution_count}>",
    ]


def test_errors_give_the_lines_of_the_cell(js):
    result = js("import 'os'\nfunction fail() {\n  throw new RangeError('boom')\n}\nawait 1\nfail()")
    cell = f"<cell-{result.execution_count}>"
    assert result.error.traceback == f"RangeError: boom\n    at fail ({cell}:3)\n    at {cell}:6"
    assert js("1\nlet = = 2").error.traceback.endswith(">:2")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("await Promise.reject(new Error('boom'))", "boom"),
        ("Promise.reject('boom')", "boom"),
        ("await Promise.any([Promise.reject(new Error('boom'))])", "boom"),
        ("Promise.reject(new Error('boom')); 1", "boom"),
        ("setTimeout(() => { throw new Error('boom') }, 5)", "boom"),
        ("require('fs').readFileSync(0)", "no standard input"),
        ("for await (const chunk of process.stdin);", "no standard input"),
    ],
)
def test_failures(js, code, message):
    result = js(code)
    assert result.status == "error"
    assert message in result.errors


def test_exit_ends_only_the_cell(js):
    result = js("(() => { try { process.exit(3) } catch { console.log('caught') } })(); console.log('after')")
    assert (result.exit_code, result.output, result.background_output) == (3, "", "")
    assert js("process.exit(0)").status == "ok"


def test_env_lasts_one_call(js):
    assert js("process.env.ONCE", env={"ONCE": "1"}).output.strip() == "'1'"
    assert js("'ONCE' in process.env").output.strip() == "false"


def test_an_earlier_cells_output_is_background(js):
    js("let go; const gone = new Promise((r) => { go = r }).then(() => console.log('old'))")
    result = js("go(); await gone; console.log('new')")
    assert (result.output, result.background_output) == ("new\n", "old\n")


@pytest.mark.parametrize(
    "code",
    [
        "process.on('SIGINT', () => {}); while (true) {}",
        "await sleep(1); while (true) {}",
        "while (true) await null",
        "while (true) console.log('x')",
        "setInterval(() => { while (true) {} }, 1)",
        "setImmediate(() => {}); setImmediate(() => { while (true) {} })",
        "await new Promise(() => {})",
    ],
)
def test_a_timeout_keeps_state(js, code):
    js(f"{SLEEP} let kept = 41")
    assert js(code, timeout=0.3).status == "timeout"
    assert js("await sleep(1); await new Promise(setImmediate); kept + 1").output.strip() == "42"


@pytest.mark.parametrize("settle", ["resolve", "reject"])
def test_a_stopped_cell_never_resumes(js, settle):
    js("let resumed = false, resolve, reject; const gate = new Promise((...both) => { [resolve, reject] = both })")
    code = "async function main() { try { await gate } catch {} resumed = true }; await main()"
    assert js(code, timeout=0.2).status == "timeout"
    assert js(f"{settle}(); await new Promise(setImmediate); resumed").output.strip() == "false"


def test_a_signal_between_cells_is_harmless():
    with UnsafeLocalCodeExecutor() as executor, executor.session("s") as session:
        pid = session.run("process.pid", language="js").output
        os.kill(int(pid), signal.SIGINT)
        session.run("1")  # Time for the signal to arrive.
        assert session.run("process.pid", language="js").output == pid


def test_variables_cross_as_json(js, shared):
    js("const crossing = 0, nan = [NaN]")
    shared.set_variable("crossing", {"a": [1, None, "é"]}, language="js")
    js("crossing.a.push(2.5)")
    assert shared.get_variable("crossing", language="js") == {"a": [1, None, "é", 2.5]}
    assert ("crossing", "Object") in [(each.name, each.type) for each in shared.variables(language="js")]
    with pytest.raises(VariableError, match="NaN"):
        shared.get_variable("nan", language="js")
    for value in (2**53, float("nan"), {1: 2}, b""):
        with pytest.raises(VariableError, match="cannot hold"):
            shared.set_variable("crossing", value, language="js")


@pytest.mark.usefixtures("typescript")
def test_typescript_shares_the_state(js):
    result = js("interface P { x: number }\nconst typed: P = await { x: 41 }\ntyped.x as number", "ts")
    assert (result.output.strip(), result.errors) == ("41", "")
    assert js("import {sep, ParsedPath} from 'path'; sep as ParsedPath", "ts").output.strip() == "'/'"
    assert js("typed.x + 1").output.strip() == "42"
    assert js("type T = 1\nthrow new Error('boom')", "ts").error.traceback.endswith(">:2")


def test_allowed_modules():
    with BuiltInCodeExecutor(allowed_modules=["path", "npm:@a/b-c"]) as executor, executor.session("s") as session:
        session.write_file("node_modules/@a/b-c/index.js", "")
        assert session.run("import 'node:path/posix'; require('path'); require('@a/b-c')", language="js").status == "ok"
        for code in ("require('fs')", "import 'node:fs'", "await import('fs/promises')"):
            assert "'fs' is not allowed. Allowed modules: @a/b-c, path." in session.run(code, language="js").errors


def machine_with(path):
    return Machine(sys.executable, "python", {**os.environ, "PATH": str(path)})


def fake_node(folder, script):
    folder.mkdir(parents=True)
    (folder / "node").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "node").chmod(0o755)
    return machine_with(folder)


def test_an_old_or_missing_node_is_explained(tmp_path):
    with pytest.raises(UnsupportedLanguageError, match="no `node` on PATH"):
        javascript.find_javascript(machine_with(tmp_path))
    machine = fake_node(tmp_path / "bin", "echo v22.12.0")
    assert javascript.find_javascript(machine).name == "javascript"
    with pytest.raises(UnsupportedLanguageError, match=r"22\.13 or later.*22\.12\.0"):
        javascript.find_typescript(machine)


def test_only_node_itself_is_exposed(tmp_path):
    assert javascript.runtime_paths(fake_node(tmp_path / "bin", "")) == [str(tmp_path / "bin/node")]


def test_a_shim_is_seen_through(tmp_path):
    real = shutil.which("node")
    machine = fake_node(tmp_path / "shims", f'exec "{real}" "$@"')
    (tmp_path / "installs/nodejs").mkdir(parents=True)
    assert javascript.find_javascript(machine).worker == f"javascript:{os.path.realpath(real)}"
    assert javascript.runtime_paths(machine) == [str(tmp_path / "installs/nodejs")]


def test_a_node_that_cells_could_have_written_is_not_run(tmp_path):
    machine = dataclasses.replace(fake_node(tmp_path / "bin", "echo v22.13.0"), cells_write_in=(tmp_path,))
    assert javascript.runtime_paths(machine) == []
    with pytest.raises(UnsupportedLanguageError, match="no `node` on PATH"):
        javascript.find_javascript(machine)


def test_a_file_that_was_stopped_while_loading_is_loaded_again(js, shared):
    shared.write_file("stopped.cjs", "while (!globalThis.ready);\nexports.value = 7")
    assert js("require('./stopped.cjs')", timeout=1).status == "timeout"
    assert js("globalThis.ready = true; require('./stopped.cjs').value").output.strip() == "7"


@pytest.mark.usefixtures("typescript")
def test_a_part_of_node_that_was_stopped_while_loading_is_loaded_again(session):
    # The type stripper makes its WebAssembly module as it loads, on its first use.
    trap = "const { Module } = WebAssembly; WebAssembly.Module = function () { for (;;); }"
    assert session.run(trap, language="javascript").status == "ok"
    assert (
        session.run("require('module').stripTypeScriptTypes('1')", language="javascript", timeout=1).status == "timeout"
    )
    assert session.run("WebAssembly.Module = Module", language="javascript").status == "ok"
    result = session.run("1 as number", language="typescript")
    assert result.output.strip() == "1", result.errors


@pytest.mark.executors("namespaces")
def test_a_timeout_does_not_cut_short_the_loading_of_typescript(session, typescript):
    slow_down = """
var hasLoaded = false;
WebAssembly.Instance = new Proxy(WebAssembly.Instance, {construct(plain, given) {
  for (const end = Date.now() + 400; Date.now() < end; );
  hasLoaded = true;
  return new plain(...given);
}}); 0"""
    session.run(slow_down, "javascript")
    assert session.run("while (true);", "typescript", timeout=0.05).status == "timeout"
    assert session.run("hasLoaded", "javascript").output == "true\n"
    assert session.run("const n: number = 2; n", "typescript").output == "2\n"
