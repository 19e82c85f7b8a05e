// Runs a cell's code, and provides what the rewritten code calls.
'use strict';
const { inspect, types } = require('node:util');
const { runInThisContext } = require('node:vm');
const { Cell } = require('./cell.cjs');
const { compile } = require('./compile.cjs');
const { frames } = require('./errors.cjs');
const variables = require('./variables.cjs');
const { Error, Promise, SyntaxError } = globalThis;

const MOST_SHOWN = 4 * 2 ** 20;
/** What `process.exit` throws to unwind the stack. */
const EXIT = Symbol('process.exit');

function installRuntime(modules, interrupts) {
  let kept;
  const runtime = {
    get stopped() {
      return Cell.owner?.stopped;
    },
    get never() {
      return new Promise(() => {});
    },
    keep(value) {
      kept = value;
      return runtime.stopped;
    },
    take() {
      const value = kept;
      kept = undefined;
      return value;
    },
    continueExit() {
      if (Cell.owner?.exited) throw EXIT;
    },
    same: (value) => value,
    unlessPromise: (value) => (types.isPromise(value) ? undefined : value),
    seal: variables.seal,
    shadows: variables.shadows,
    meta: modules.meta,
    import: (specifier, options) => modules.import(specifier, options),
    beforeTermination: () => interrupts.beforeTermination(),
  };
  Object.defineProperty(globalThis, '$kx', { value: runtime });
  variables.provide(modules.globals);
}

function compileCell(code, language, filename, interrupts) {
  try {
    return compile(code, language, (work) => interrupts.protect(work));
  } catch (error) {
    if (!error.loc) throw error;
    const located = new SyntaxError(error.message.replace(/ \(\d+:\d+\)$/, ''));
    located.stack = `    at ${filename}:${error.loc.line}`;
    throw located;
  }
}

/** The text of the cell's last value, if that is worth showing. */
async function evaluate({ code, language, number }, modules, interrupts) {
  const filename = `<cell-${number}>`;
  const { names, imports, hoisted, body } = compileCell(code, language, filename, interrupts);
  const load = (source) => runInThisContext(variables.inScope(source), { filename });
  for (const statement of imports) {
    const bindings = await modules.bind(statement, language);
    if (Cell.owner.stopped) return undefined;
    for (const [name, value] of bindings) variables.define(name, value);
  }
  const dropUnreached = variables.open(names);
  try {
    const run = load(body);
    if (hoisted) load(hoisted)();
    return show(await run());
  } catch (error) {
    dropUnreached();
    throw error;
  }
}

function show(value) {
  const isTimer = ['Timeout', 'Immediate'].includes(value?.constructor?.name) && '_idleNext' in value;
  if (value === undefined || isTimer) return undefined;
  if (value instanceof Error) return [`${value.name}: ${value.message}`, ...frames(value.stack)].join('\n');
  return inspect(value, { depth: 4 }).slice(0, MOST_SHOWN);
}

module.exports = { EXIT, evaluate, installRuntime };
