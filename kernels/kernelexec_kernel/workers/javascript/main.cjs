// The worker's loop: one request at a time, each answered once.
'use strict';
const process = require('node:process');
const { Cell } = require('./cell.cjs');
const { Channel } = require('./channel.cjs');
const { describe, describeInterruption, hideOwnFrames } = require('./errors.cjs');
const { EXIT, evaluate, installRuntime } = require('./evaluate.cjs');
const { Interrupts } = require('./interrupts.cjs');
const { Modules } = require('./modules.cjs');
const saving = require('./saving.cjs');
const { captureOutput, refuseInput } = require('./stdio.cjs');
const variables = require('./variables.cjs');
const { Number, Object } = globalThis;

// Small enough for one write, which termination cannot cut in two.
const BACKGROUND_CHARACTERS = 4096;
const STILL_RUNNING = 'Timers or other work of this cell are still pending. What they print will be background output.';

const { descriptor, allowedModules } = JSON.parse(process.argv.pop());
const channel = new Channel(descriptor);
const interrupts = new Interrupts();
const modules = new Modules(process.cwd(), allowedModules);
/** The request that is being served: its cell, and the environment variables that it has hidden. */
let current = null;

function serve(request) {
  const cell = new Cell();
  const env = request.env ?? {};
  current = { cell, hidden: Object.keys(env).map((name) => [name, process.env[name]]) };
  Object.assign(process.env, env);
  process.exitCode = undefined;
  interrupts.arm();
  channel.send({ type: 'started' });
  if (request.type === 'execute') cell.run(() => execute(cell, request));
  else finish(cell, answer(request));
}

function answer(request) {
  if (request.type === 'start') return {};
  try {
    if (request.type === 'finish') return runExitListeners();
    const handler = variables.handlers[request.type] ?? saving.handlers[request.type];
    return handler ? handler(request) : { refusal: `JavaScript has no '${request.type}' request` };
  } catch (error) {
    return { refusal: describe(error).value };
  }
}

function runExitListeners() {
  for (const listener of exitListeners()) listener.call(process, 0);
  return {};
}

function exitListeners() {
  return process.listeners('exit').filter((listener) => !ownExitListeners.includes(listener));
}

async function execute(cell, request) {
  try {
    const shown = await evaluate(request, modules, interrupts);
    const notices = (await cell.drain()) ? [STILL_RUNNING] : [];
    if (!cell.stopped) finish(cell, { exit_code: Number(process.exitCode ?? 0), notices }, shown);
  } catch (error) {
    if (!cell.stopped) finish(cell, { exit_code: 1, error: describe(error) });
  }
}

function finish(cell, reply, shown) {
  if (cell.ended) return;
  interrupts.disarm();
  cell.ended = true;
  for (const [name, value] of current.hidden) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  current = null;
  if (shown !== undefined) channel.send({ type: 'display', data: { 'text/plain': shown }, is_result: true });
  channel.send({ ...reply, type: 'reply', needs_finish: exitListeners().length > 0 });
}

/** Ends a cell from outside its flow of control. */
function abort(cell, reply) {
  cell.stop();
  finish(cell, reply);
}

function sendBackground(text) {
  for (let start = 0; start < text.length; ) {
    let end = start + BACKGROUND_CHARACTERS;
    if (text.codePointAt(end - 1) > 0xffff) end++;
    channel.send({ type: 'stream', name: 'background', text: text.slice(start, end) });
    start = end;
  }
}

function onUncaught(thrown) {
  const cell = Cell.owner ?? current?.cell;
  if (thrown === EXIT || cell?.stopped) return;
  const error = describe(thrown);
  if (cell && !cell.ended) abort(cell, { exit_code: 1, error });
  else sendBackground(`${error.traceback}\n`);
}

function exit(code = process.exitCode) {
  const cell = Cell.owner ?? current?.cell;
  if (cell) {
    cell.exited = true;
    abort(cell, { exit_code: Number(code) & 0xff });
  }
  throw EXIT;
}

process.execArgv.length = 0; // `child_process.fork` would pass them on.
process.argv[1] = modules.meta.filename;
process.exit = exit;
process.on('uncaughtException', onUncaught).on('unhandledRejection', onUncaught);
hideOwnFrames();
captureOutput(sendBackground);
refuseInput();
installRuntime(modules, interrupts);
saving.noteSettings();
const ownExitListeners = process.listeners('exit');
interrupts.start(
  () => {
    channel.send({ type: 'ready' });
    channel.listen(serve, () => process.kill(process.pid, 'SIGKILL'));
  },
  (stack) => abort(current.cell, { exit_code: 1, error: describeInterruption(stack) }),
);
