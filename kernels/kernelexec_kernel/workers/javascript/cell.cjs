// One cell, and the asynchronous work that descends from it.
'use strict';
const { AsyncLocalStorage, createHook } = require('node:async_hooks');
const process = require('node:process');
const { clearImmediate, clearTimeout, setImmediate, setTimeout } = require('node:timers');
const { Promise, Set, performance } = globalThis;

const GRACE_MS = 2000;
const POLL_MS = 2;
const TRACKED = new Set(['Timeout', 'Immediate', 'PROCESSWRAP', 'PIPEWRAP', 'TCPWRAP', 'WORKER', 'ZLIB']);
const storage = new AsyncLocalStorage();

const isTimer = (resource) => '_idleTimeout' in resource;
const isAlive = (resource) => !resource._destroyed && (resource.hasRef ? resource.hasRef() : Boolean(resource.buffer));

class Cell {
  /** Once true, none of its code may run again. */
  stopped = false;
  exited = false;
  ended = false;
  #resources = [];
  #pruneAt = 1000;

  /** The cell that the running code descends from. */
  static get owner() {
    return storage.getStore();
  }

  run(action) {
    return storage.run(this, action);
  }

  track(resource) {
    if (this.#resources.length > this.#pruneAt) {
      this.#resources = this.#resources.filter(isAlive);
      this.#pruneAt = 1000 + 2 * this.#resources.length;
    }
    this.#resources.push(resource);
  }

  stop() {
    this.stopped = true;
    for (const resource of this.#resources.splice(0)) {
      if (isTimer(resource)) clearTimeout(resource);
      else if ('_onImmediate' in resource) clearImmediate(resource);
    }
  }

  /** Gives timers and I/O a short while to finish, as a script would. Says whether any are left. */
  async drain() {
    const deadline = performance.now() + GRACE_MS;
    const isNear = (resource) => !isTimer(resource) || resource._idleTimeout <= GRACE_MS;
    const isBusy = () => process._getActiveRequests().length || this.#resources.some((r) => isAlive(r) && isNear(r));
    // Unhandled rejections are reported before the next turn of the event loop.
    await new Promise((resolve) => storage.run(undefined, setImmediate, resolve));
    while (!this.ended && isBusy() && performance.now() < deadline) {
      await new Promise((resolve) => storage.run(undefined, setTimeout, resolve, POLL_MS));
    }
    return this.#resources.some(isAlive);
  }
}

/** Termination inside an immediate would wreck Node's queue of them, so each runs in the tick that follows it. */
function runOutsideQueue(immediate) {
  const callback = immediate._onImmediate;
  immediate._onImmediate = (...values) => process.nextTick(() => callback.apply(immediate, values));
}

createHook({
  init(_id, type, _trigger, resource) {
    if (type === 'Immediate') runOutsideQueue(resource);
    if (TRACKED.has(type)) Cell.owner?.track(resource);
  },
}).enable();

module.exports = { Cell };
