// Messages to and from the front. Writes are synchronous, so that they keep their order with printed text.
'use strict';
const { writeSync } = require('node:fs');
const { Socket } = require('node:net');
const { Atomics, Buffer } = globalThis;
const { parse, stringify } = JSON;

const pause = new Int32Array(new SharedArrayBuffer(4));

function writeAll(descriptor, bytes) {
  for (let written = 0; written < bytes.length; ) {
    try {
      written += writeSync(descriptor, bytes, written);
    } catch (error) {
      if (error.code !== 'EAGAIN') throw error;
      Atomics.wait(pause, 0, 0, 1);
    }
  }
}

class Channel {
  constructor(descriptor) {
    this.descriptor = descriptor;
  }

  send(message) {
    writeAll(this.descriptor, Buffer.from(`${stringify(message)}\n`));
  }

  listen(onMessage, onClose) {
    let partial = '';
    const socket = new Socket({ fd: this.descriptor }).setEncoding('utf8');
    socket.on('error', onClose).on('close', onClose);
    socket.on('data', (text) => {
      const lines = text.split('\n');
      lines[0] = partial + lines[0];
      partial = lines.pop();
      for (const line of lines) onMessage(parse(line));
    });
  }
}

module.exports = { Channel, writeAll };
