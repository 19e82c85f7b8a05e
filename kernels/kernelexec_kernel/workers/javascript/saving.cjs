// Saves and loads the variables that hold plain data, the built-in modules that variables name, the current directory,
// and changes to the environment and to a few settings. The file is one value in V8's serialization format, which later
// Nodes can read.
'use strict';
const { Buffer } = require('node:buffer');
const { readFileSync, writeFileSync } = require('node:fs');
const { builtinModules } = require('node:module');
const path = require('node:path');
const process = require('node:process');
const util = require('node:util');
const { Deserializer, Serializer } = require('node:v8');
const variables = require('./variables.cjs');
const { Array, ArrayBuffer, Date, Error, Map, Object, RegExp, Reflect, Set } = globalThis;
const { types } = util;

const ERRORS = [Error, EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError];
const PLAIN = new Set([Object, Array, ArrayBuffer, Date, Map, RegExp, Set, ...ERRORS].map((kind) => kind.prototype));
const workspace = process.cwd();
const startingEnv = { ...process.env };
const BUILT_INS = ['Array', 'BigInt', 'Date', 'JSON', 'Map', 'Math', 'Number', 'Object', 'Promise', 'RegExp', 'Set', 'String']
  .flatMap((name) => [[name, globalThis[name]], [`${name}.prototype`, globalThis[name].prototype ?? {}]]);
let startingSettings;
let startingBuiltIns;

/** Returns the properties of the built-in objects by name, without calling any getter. */
function builtIns() {
  const properties = ([name, owner]) =>
    Object.entries(Object.getOwnPropertyDescriptors(owner)).map(([key, it]) => [`${name}.${key}`, it.get ?? it.value]);
  return new Map(BUILT_INS.flatMap(properties));
}

/** Returns each setting's name, its value and a function that sets it. */
function settings() {
  const property = (prefix, owner, key) => [`${prefix}.${key}`, owner[key], (value) => Reflect.set(owner, key, value)];
  const options = util.inspect.defaultOptions;
  return [
    ['process.umask', process.umask(), (mask) => process.umask(mask)],
    property('Error', Error, 'stackTraceLimit'),
    ...Object.keys(options).map((key) => property('util.inspect.defaultOptions', options, key)),
  ];
}

/** Notes the settings that the worker starts with, so that only a cell's changes are saved. */
function noteSettings() {
  startingSettings = new Map(settings());
  startingBuiltIns = builtIns();
}

/**
 * Returns why a value is not plain data, if it is not: V8 would refuse it, or silently drop a part of it.
 * What V8 drops and `load` can put back is added to `marks`.
 */
function inspect(root, marks) {
  const seen = new Set([root]);
  for (const value of seen) {
    if (typeof value === 'function' || typeof value === 'symbol') return `it is or holds a ${typeof value}`;
    if (typeof value !== 'object' || value === null) continue;
    if (types.isProxy(value)) return 'it is or holds a Proxy';
    if (Buffer.isBuffer(value)) marks.buffers.push(value);
    if (ArrayBuffer.isView(value)) continue;
    const prototype = Object.getPrototypeOf(value);
    if (prototype === null) marks.bare.push(value);
    else if (!PLAIN.has(prototype)) return `it is or holds an instance of ${prototype.constructor?.name || 'a class'}`;
    if (!Object.isExtensible(value)) (Object.isFrozen(value) ? marks.frozen : marks.sealed).push(value);
    const add = (part) => (part === null || !['object', 'function', 'symbol'].includes(typeof part)) || seen.add(part);
    if (types.isMap(value) || types.isSet(value)) value.forEach((item, key) => add(item) && add(key));
    if (Array.isArray(value)) value.forEach(add);
    else if (prototype === Object.prototype || prototype === null) {
      for (const key of Reflect.ownKeys(value)) {
        const property = Object.getOwnPropertyDescriptor(value, key);
        if (typeof key === 'symbol' || !('value' in property && property.enumerable)) {
          return 'it has a getter, a symbol as a key or a hidden property';
        }
        add(property.value);
      }
    } else if (Object.keys(value).length) return `it has a ${prototype.constructor.name} with properties of its own`;
  }
  return null;
}

function builtInName(value) {
  const isLoaded = (name) => process.moduleLoadList.includes(`NativeModule ${name}`);
  return builtinModules.find((name) => isLoaded(name) && require(`node:${name}`) === value);
}

function serialize(value) {
  const serializer = new Serializer();
  serializer.writeHeader();
  serializer.writeValue(value);
  return serializer.releaseBuffer();
}

function save({ path: file }) {
  const state = { values: [], modules: [], unsaved: [], constants: [], marks: [], settings: new Map() };
  for (const { name, value, isConstant } of variables.all()) {
    const marks = { buffers: [], bare: [], frozen: [], sealed: [] };
    const reason = inspect(value, marks);
    if (!reason) state.marks.push(marks);
    if (!reason) state.values.push([name, value]);
    else if (builtInName(value)) state.modules.push([name, builtInName(value)]);
    else state.unsaved.push({ name, reason: `only plain data is saved, and ${reason}` });
    if (isConstant && state.unsaved.at(-1)?.name !== name) state.constants.push(name);
  }
  const names = new Set([...Object.keys(startingEnv), ...Object.keys(process.env)]);
  state.env = [...names].filter((name) => startingEnv[name] !== process.env[name]).map((name) => [name, process.env[name]]);
  for (const [name, value] of settings()) {
    if (Object.is(value, startingSettings.get(name))) continue;
    const reason = inspect(value, { buffers: [], bare: [], frozen: [], sealed: [] });
    if (reason) state.unsaved.push({ name, reason: `only plain data is saved, and ${reason}` });
    else state.settings.set(name, value);
  }
  const present = builtIns();
  for (const name of new Set([...startingBuiltIns.keys(), ...present.keys()])) {
    if (Object.is(startingBuiltIns.get(name), present.get(name))) continue;
    state.unsaved.push({ name, reason: 'changes to built-in objects are not saved' });
  }
  state.cwd = currentDirectory();
  writeFileSync(file, serialize(state));
  return { unsaved: state.unsaved.slice(0, 1000) };
}

function currentDirectory() {
  try {
    const relative = path.relative(workspace, process.cwd());
    return relative.startsWith('..') ? process.cwd() : relative;
  } catch {
    return ''; // It has been removed.
  }
}

function load({ path: file }) {
  const deserializer = new Deserializer(readFileSync(file));
  deserializer.readHeader();
  const state = deserializer.readValue();
  for (const { buffers, bare, frozen, sealed } of state.marks) {
    for (const value of buffers) Object.setPrototypeOf(value, Buffer.prototype);
    for (const value of bare) Object.setPrototypeOf(value, null);
    frozen.forEach(Object.freeze);
    sealed.forEach(Object.seal);
  }
  for (const [name, value] of state.values) variables.define(name, value);
  for (const [name, module] of state.modules) variables.define(name, require(`node:${module}`));
  variables.seal(state.constants);
  for (const [name, value] of state.env) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  for (const [name, , set] of settings()) if (state.settings?.has(name)) set(state.settings.get(name));
  try {
    process.chdir(path.resolve(workspace, state.cwd));
  } catch {
    state.unsaved.push({ name: '<working directory>', reason: 'it no longer exists' });
  }
  return { unsaved: state.unsaved.slice(0, 1000) };
}

module.exports = { handlers: { save, load }, noteSettings };
