// A thread that hears SIGINT even while the main thread is in a loop, and ends that loop.
'use strict';
const { Session } = require('node:inspector');
const { runInThisContext } = require('node:vm');
const { parentPort, workerData: running } = require('node:worker_threads');

const PATIENCE_MS = 100;
const [TERMINABLE, PROTECTED, TERMINATING] = [0, 1, 2];
const never = new Int32Array(new SharedArrayBuffer(4));
let session;

function waitForSigint(onListening) {
  globalThis.sleep = () => {
    onListening?.();
    Atomics.wait(never, 0, 0);
  };
  try {
    runInThisContext('sleep()', { breakOnSigint: true });
  } catch (error) {
    if (error.code !== 'ERR_SCRIPT_EXECUTION_INTERRUPTED') throw error;
  }
}

function terminateMainThreadCode() {
  if (Atomics.compareExchange(running, 1, TERMINABLE, TERMINATING) === PROTECTED) return;
  if (!session) {
    session = new Session();
    session.connectToMainThread();
  }
  session.post('Runtime.evaluate', { expression: '$kx.beforeTermination()' });
  session.post('Runtime.terminateExecution');
}

/** Asks first, which is enough for a request that is only waiting. */
function stop(request) {
  while (Atomics.load(running, 0) === request) {
    parentPort.postMessage(request);
    if (Atomics.wait(running, 0, request, PATIENCE_MS) === 'timed-out') terminateMainThreadCode();
  }
}

for (waitForSigint(() => parentPort.postMessage(0)); ; waitForSigint()) {
  const request = Atomics.load(running, 0);
  if (request) stop(request);
}
