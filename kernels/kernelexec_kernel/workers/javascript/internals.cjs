// All that the worker takes from Node's internals, which `--expose-internals` opens.
'use strict';
const process = require('node:process');
const { Object } = globalThis;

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
const builtinModules = require('internal/modules/helpers').loadBuiltinModule?.('fs', 'fs')?.constructor.map;
const importLoader = () =>
  require('internal/modules/esm/loader').getOrInitializeCascadedLoader?.() ??
  require('internal/process/esm_loader').esmLoader;

module.exports = {
  quietly,
  /** The ES modules that have been loaded, by URL. */
  importCache: () => importLoader().loadCache ?? importLoader().moduleMap,
  /** Passes what each import resolves to through `change`. Node has a public hook for this only from 22.15. */
  afterResolving(change) {
    const loader = importLoader();
    const resolve = loader.resolve.bind(loader);
    loader.resolve = (...request) => {
      const found = resolve(...request);
      return found.then ? found.then(change) : change(found);
    };
  },
  acorn: require('internal/deps/acorn/acorn/dist/acorn'),
  /** From now on, SIGINT does nothing unless a script with `breakOnSigint` is running. */
  holdSigint: () => internalBinding('contextify').startSigintWatchdog(),
  /** Terminated code never leaves its async context, and Node aborts if it notices. */
  disableAsyncChecks() {
    asyncWrap.async_hook_fields[asyncWrap.constants.kCheck] = 0;
    asyncWrap.async_hook_fields[asyncWrap.constants.kTotals] = 0;
  },
  clearAsyncStack: () => asyncWrap.clearAsyncIdStack(),
  /** Termination skips the loaders' `finally`, and they would hand out the half-made exports for ever. */
  forgetUnfinishedModules() {
    for (const builtin of builtinModules?.values() ?? []) {
      if (builtin.loading) Object.assign(builtin, { loading: false, exports: {} });
    }
    for (const [path, file] of Object.entries(require.cache)) {
      if (file?.loaded === false) delete require.cache[path];
    }
  },
};
