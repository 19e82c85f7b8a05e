// The session's variables, which are properties of the global object.
'use strict';
const { readFileSync, writeFileSync } = require('node:fs');
const { types } = require('node:util');
const { Array, JSON, Number, Object, Set, String, TypeError } = globalThis;

// A longer list would not fit in a message. `requests.py` has the same limits.
const MOST_VARIABLES = 200_000;
const MOST_LISTED_MEGABYTES = 48;
const builtIn = new Set(Object.getOwnPropertyNames(globalThis));
const declared = new Set();
/** A cell's own `class Map` or `class Event`. As globals, these would break Node's libraries and this worker. */
const shadows = Object.create(null);
const homeOf = (name) => (builtIn.has(name) && /^[A-Z]/.test(name) ? shadows : globalThis);

const read = (name) => (name in shadows ? shadows : globalThis)[name];

function define(name, value) {
  Object.defineProperty(homeOf(name), name, { value, writable: true, enumerable: true, configurable: true });
  declared.add(name);
}

/** Lets a cell declare these names, again or not. Returns a function that drops the new ones it never reached. */
function open(names) {
  const fresh = names.filter((name) => !Object.hasOwn(globalThis, name));
  for (const name of names) define(name, read(name));
  return () => fresh.forEach((name) => globalThis[name] === undefined && delete globalThis[name]);
}

function seal(names) {
  for (const name of names) {
    const value = read(name);
    const set = () => {
      throw new TypeError(`Assignment to constant variable '${name}'.`);
    };
    Object.defineProperty(homeOf(name), name, { get: () => value, set });
  }
}

/** Makes a function of `source` that sees the shadows. `with` is slow, so it is only for code that names one. */
function inScope(source) {
  const isNamed = Object.keys(shadows).some((name) => source.includes(name));
  return `${isNamed ? 'with ($kx.shadows) ' : ''}(${source})`;
}

/** Adds globals that are not the session's variables. */
function provide(values) {
  Object.assign(globalThis, values);
  for (const name of Object.keys(values)) builtIn.add(name);
}

const isVariable = (name) => Object.hasOwn(globalThis, name) && (declared.has(name) || !builtIn.has(name));

/** Marks a string that stands for a number's digits. `JSON.rawJSON` needs Node 21. */
const DIGITS = `digits${Math.random().toString(36).slice(2)}:`;
const MARKED = new RegExp(`"${DIGITS}([^"]*)"`, 'g');

/** Refuses what JSON would silently turn into null or {}. */
function faithfully(_key, value) {
  if (types.isTypedArray(value) || types.isSet(value)) return Array.from(value);
  if (typeof value === 'bigint') return DIGITS + value;
  if (typeof value === 'number' && !Number.isFinite(value)) throw new TypeError(`${value} is not a JSON value`);
  // Written in full, such a double ends in zeros that would be read as an integer's own digits.
  if (Number.isInteger(value) && !Number.isSafeInteger(value)) return DIGITS + value.toExponential();
  const opaque = [types.isMap, types.isPromise, types.isRegExp, types.isNativeError].some((is) => is(value));
  if (opaque || ['function', 'symbol'].includes(typeof value)) {
    throw new TypeError(`a ${typeOf(value)} is not a JSON value`);
  }
  return value;
}

function typeOf(value) {
  if (value === null) return 'null';
  if (types.isProxy(value)) return 'Proxy';
  return typeof value === 'object' ? String(Object.getPrototypeOf(value)?.constructor?.name || 'Object') : typeof value;
}

function summarize(value) {
  if (types.isProxy(value)) return '';
  if (typeof value === 'string') return JSON.stringify(value.length > 30 ? `${value.slice(0, 27)}...` : value);
  if (typeof value === 'number' || typeof value === 'boolean') return String(value);
  if (Array.isArray(value) || types.isTypedArray(value)) return `${value.length} items`;
  return types.isMap(value) || types.isSet(value) ? `${value.size} items` : '';
}

const ownNames = () => [...new Set([...Object.keys(globalThis), ...Object.keys(shadows)])].filter(isVariable);

/** Every variable of the session's, private ones too. */
function all() {
  const isConstant = (name) => !Object.getOwnPropertyDescriptor(name in shadows ? shadows : globalThis, name).writable;
  return ownNames().map((name) => ({ name, value: read(name), isConstant: isConstant(name) }));
}

const handlers = {
  set_variable({ name, path }) {
    define(name, JSON.parse(readFileSync(path, 'utf8')));
  },
  get_variable({ name, path }) {
    if (!isVariable(name)) return { missing: true };
    writeFileSync(path, JSON.stringify(read(name) ?? null, faithfully).replace(MARKED, '$1'));
  },
  variables() {
    const names = ownNames().filter((name) => !name.startsWith('_'));
    const describe = (name) => ({ name, type: typeOf(read(name)), summary: summarize(read(name)) });
    const variables = names.map(describe);
    // The front escapes all but ASCII, which takes at most three times the bytes.
    const megabytes = (3 * Buffer.byteLength(JSON.stringify(variables))) / 2 ** 20;
    if (names.length <= MOST_VARIABLES && megabytes <= MOST_LISTED_MEGABYTES) return { variables };
    const limit = `${MOST_VARIABLES.toLocaleString('en')} names and ${MOST_LISTED_MEGABYTES} MB`;
    return { refusal: `there are ${names.length} variables, and a list is limited to ${limit}. Delete some first` };
  },
};

module.exports = { all, define, handlers, inScope, open, provide, seal, shadows };
