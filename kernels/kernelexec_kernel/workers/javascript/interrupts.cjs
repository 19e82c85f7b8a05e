// The main thread's side of `watchdog.cjs`.
'use strict';
const process = require('node:process');
const { Worker } = require('node:worker_threads');
const internals = require('./internals.cjs');
const { Atomics, Error } = globalThis;

const [TERMINABLE, PROTECTED] = [0, 1];

class Interrupts {
  /** The number of the request that may be interrupted, or 0; then whether its code may be terminated. */
  #running = new Int32Array(new SharedArrayBuffer(8));
  #count = 0;
  #terminatedAt = null;

  start(onReady, onInterrupt) {
    internals.holdSigint();
    keepSigintFromListeners();
    const watchdog = new Worker(require.resolve('./watchdog.cjs'), { workerData: this.#running, execArgv: [], env: {} });
    watchdog.on('error', (error) => {
      process.stderr.write(`The thread that stops cells has failed: ${error.message}\n`);
      process.reallyExit(1);
    });
    watchdog.on('message', (request) => {
      if (request === 0) return onReady();
      const stack = this.#terminatedAt;
      this.#terminatedAt = null;
      if (stack) {
        internals.clearAsyncStack();
        internals.forgetUnfinishedModules();
      }
      if (request === Atomics.load(this.#running, 0)) onInterrupt(stack ?? '');
    });
  }

  /** Runs code that would be left broken if it were terminated halfway. */
  protect(work) {
    if (Atomics.compareExchange(this.#running, 1, TERMINABLE, PROTECTED) !== TERMINABLE) throw new Error('interrupted');
    try {
      return work();
    } finally {
      Atomics.store(this.#running, 1, TERMINABLE);
    }
  }

  arm() {
    Atomics.store(this.#running, 1, TERMINABLE);
    Atomics.store(this.#running, 0, ++this.#count);
  }

  disarm() {
    Atomics.store(this.#running, 0, 0);
    Atomics.notify(this.#running, 0);
  }

  /** Runs on top of the code that is about to be terminated. */
  beforeTermination() {
    internals.disableAsyncChecks();
    this.#terminatedAt ??= new Error().stack;
  }
}

/** Otherwise `process.on('SIGINT')` would take the signal from the watchdog. */
function keepSigintFromListeners() {
  for (const event of ['newListener', 'removeListener']) {
    for (const listener of process.listeners(event)) {
      process.off(event, listener).on(event, (name, ...rest) => name === 'SIGINT' || listener(name, ...rest));
    }
  }
}

module.exports = { Interrupts };
