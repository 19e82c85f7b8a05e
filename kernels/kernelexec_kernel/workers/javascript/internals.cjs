// All that the worker takes from Node's internals, which `--expose-internals` opens.
'use strict';
const process = require('node:process');

/** Runs `action` without the warnings that Node gives about internal and experimental features. */
function quietly(action) {
  const { emitWarning } = process;
  process.emitWarning = () => {};
  try {
    return action();
  } finally {
    process.emitWarning = emitWarning;
  }
}

const { internalBinding } = quietly(() => require('internal/test/binding'));
const asyncWrap = internalBinding('async_wrap');

module.exports = {
  quietly,
  acorn: require('internal/deps/acorn/acorn/dist/acorn'),
  /** From now on, SIGINT does nothing unless a script with `breakOnSigint` is running. */
  holdSigint: () => internalBinding('contextify').startSigintWatchdog(),
  /** Terminated code never leaves its async context, and Node aborts if it notices. */
  disableAsyncChecks() {
    asyncWrap.async_hook_fields[asyncWrap.constants.kCheck] = 0;
    asyncWrap.async_hook_fields[asyncWrap.constants.kTotals] = 0;
  },
  clearAsyncStack: () => asyncWrap.clearAsyncIdStack(),
};
