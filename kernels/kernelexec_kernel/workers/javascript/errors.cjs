// Errors as short plain text, without the frames of Node and of this worker.
'use strict';
const { inspect, types } = require('node:util');
const { Error, String } = globalThis;
const { toString } = Error.prototype;

const MOST_FRAMES = 10;
const MOST_CAUSES = 3;
const MOST_CHARACTERS = 100_000;
const HIDDEN = ['node:', __dirname, '<anonymous>)', 'at <anonymous>', '[cell]'];

/** Columns in cells are left out, since rewriting moves them. */
function frames(stack) {
  return String(stack)
    .split('\n')
    .filter((line) => /^\s+at .*:\d+/.test(line) && !HIDDEN.some((part) => line.includes(part)))
    .slice(0, MOST_FRAMES)
    .map((line) => line.replace(/(<cell-\d+>:\d+):\d+/g, '$1'));
}

/** Takes this worker's frames out of every stack, since cells print the errors that they catch. */
function hideOwnFrames() {
  const format = Error.prepareStackTrace ?? ((error, sites) => [toString.call(error), ...sites].join('\n    at '));
  Error.stackTraceLimit = 30;
  Error.prepareStackTrace = (error, sites) => {
    const isOwn = (site) => site.getFileName()?.startsWith(__dirname);
    const outermost = sites.findLastIndex((site) => site.getFileName()?.startsWith('<cell-'));
    return format(error, sites.filter((site, index) => !isOwn(site) && (outermost < 0 || index <= outermost)));
  };
}

function describe(thrown, depth = 0) {
  try {
    const isError = types.isNativeError(thrown) || thrown instanceof Error;
    const name = isError ? String(thrown.name) : 'Uncaught';
    const text = isError ? String(thrown.message) : typeof thrown === 'string' ? thrown : inspect(thrown);
    const value = text.replace(/\nRequire stack:\n- .*\[cell\]$/, '').slice(0, MOST_CHARACTERS);
    const lines = [`${name}: ${value}`, ...(isError ? frames(thrown.stack) : [])];
    if (isError && thrown.cause !== undefined && depth < MOST_CAUSES) {
      lines.push(`Caused by ${describe(thrown.cause, depth + 1).traceback}`);
    }
    if (thrown instanceof AggregateError && depth < MOST_CAUSES) {
      lines.push(...thrown.errors.slice(0, MOST_CAUSES).map((each) => `Of ${describe(each, MOST_CAUSES).traceback}`));
    }
    return { name, value, traceback: lines.join('\n') };
  } catch {
    const value = 'a value that cannot be shown';
    return { name: 'Uncaught', value, traceback: `Uncaught: ${value}` };
  }
}

/** The host puts its own reason in place of the last line. */
function describeInterruption(stack) {
  return { name: 'KeyboardInterrupt', value: '', traceback: [...frames(stack), 'KeyboardInterrupt'].join('\n') };
}

module.exports = { describe, describeInterruption, frames, hideOwnFrames };
