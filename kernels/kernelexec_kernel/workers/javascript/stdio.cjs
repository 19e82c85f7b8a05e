// The standard streams as cells see them.
'use strict';
const fs = require('node:fs');
const process = require('node:process');
const { Readable } = require('node:stream');
const { Cell } = require('./cell.cjs');
const { writeAll } = require('./channel.cjs');
const { Buffer, Error } = globalThis;

const noInput = () => new Error('A cell has no standard input. Put the data in the code or in a file.');

/** Writes bypass the streams' buffers, which terminated code would leave locked. */
function captureOutput(onBackground) {
  console._ignoreErrors = false; // Or each line would queue a callback, and a loop that prints would fill the memory.
  for (const stream of [process.stdout, process.stderr]) {
    stream.write = (chunk, encoding, callback) => {
      const bytes = Buffer.from(chunk, typeof encoding === 'string' ? encoding : undefined);
      if (Cell.owner?.ended) onBackground(bytes.toString());
      else writeAll(stream.fd, bytes);
      const done = callback ?? encoding;
      if (typeof done === 'function') process.nextTick(done);
      return true;
    };
  }
}

function refuseInput() {
  const read = function () {
    this.destroy(noInput());
  };
  Object.defineProperty(process, 'stdin', { get: () => Object.assign(new Readable({ read }), { fd: 0 }) });
  const { readFileSync } = fs;
  fs.readFileSync = (file, options) => {
    if (file === 0 || file === '/dev/stdin') throw noInput();
    return readFileSync(file, options);
  };
}

module.exports = { captureOutput, refuseInput };
