// `require` and `import` for cells, which resolve as they would for a file in the workspace.
'use strict';
const { statSync } = require('node:fs');
const Module = require('node:module');
const path = require('node:path');
const process = require('node:process');
const { fileURLToPath, pathToFileURL } = require('node:url');
const { afterResolving, importCache } = require('./internals.cjs');
const { Error, Map, Object, SyntaxError } = globalThis;

/** The package or built-in module that a specifier names, or null for a file of the session's own. */
function packageOf(specifier) {
  const name = specifier.split('node_modules/').at(-1);
  if (name === specifier && /^(\.|\/|file:)/.test(name)) return null;
  return /^(?:node:)?((?:@[^/]*\/)?[^/]*)/.exec(name)[1];
}

const isOwn = (file, workspace) =>
  file.startsWith(`${workspace}/`) && !file.includes('/node_modules/') && !file.endsWith('.node');

const haveChanged = (versions) => [...versions].some(([file, version]) => versionOf(file) !== version);

/** The path of each file in the cache of ES modules, which `require` uses too, by its URL. */
function importedFiles() {
  const urls = [...importCache().keys()].filter((url) => url.startsWith('file:'));
  return new Map(urls.map((url) => [url, fileURLToPath(url)]));
}

function versionOf(file) {
  try {
    const { ctimeMs, ino, size } = statSync(file);
    return `${ino}-${size}-${ctimeMs}`;
  } catch {
    return null;
  }
}

class Modules {
  /** The session's own files that `require` has loaded, and their versions then. */
  #loaded = new Map();
  /** Likewise for `import`. */
  #imported = new Map();
  #generation = 0;
  #isHooked = false;
  #allowed;
  #import;

  constructor(workspace, allowed) {
    const filename = path.join(workspace, '[cell]');
    const importer = new Module(filename);
    importer._compile('module.exports = (specifier, options) => import(specifier, options)', filename);
    this.#import = importer.exports;
    this.#allowed = allowed?.map((name) => name.replace(/^npm:/, ''));
    this.meta = { url: pathToFileURL(filename).href, filename, dirname: workspace };

    const plain = Module.createRequire(filename);
    const fresh = (specifier) => {
      this.#forgetChanged();
      const exported = plain(specifier);
      this.#noteLoaded(workspace);
      return exported;
    };
    const module = new Module(filename);
    const require = Object.assign(this.#checked(fresh), plain, { main: module });
    this.globals = { require, module, exports: module.exports, __filename: filename, __dirname: workspace };
    process.getBuiltinModule &&= this.#checked(process.getBuiltinModule);
  }

  async import(specifier, options) {
    this.#noteChanges(`${specifier}`);
    return this.#checked(this.#import)(`${specifier}`, options);
  }

  /** The names and values that an import statement declares. */
  async bind({ specifier, attributes, bindings }, language) {
    const namespace = await this.import(specifier, { with: attributes });
    return bindings.flatMap(({ local, imported }) => {
      if (imported === null) return [[local, namespace]];
      if (imported in namespace) return [[local, namespace[imported]]];
      if (language === 'typescript') return []; // A type, which tsc would have left out.
      throw new SyntaxError(`The module '${specifier}' has no export named '${imported}'`);
    });
  }

  #noteLoaded(workspace) {
    for (const file of [...Object.keys(Module._cache), ...importedFiles().values()]) {
      if (isOwn(file, workspace) && !this.#loaded.has(file)) this.#loaded.set(file, versionOf(file));
    }
  }

  /** All of them, since any may have loaded the one that changed. */
  #forgetChanged() {
    if (!haveChanged(this.#loaded)) return;
    for (const file of this.#loaded.keys()) delete Module._cache[file];
    for (const [url, file] of importedFiles()) {
      if (this.#loaded.has(file)) Map.prototype.delete.call(importCache(), url);
    }
    this.#loaded.clear();
  }

  /** `import` takes a URL with another query for another module, so an edit starts a new generation of them. */
  #noteChanges(specifier) {
    if (packageOf(specifier) !== null) return;
    if (haveChanged(this.#imported)) {
      for (const file of this.#imported.keys()) delete Module._cache[file];
      this.#imported.clear();
      this.#generation += 1;
    }
    this.#followImports();
  }

  #current(found) {
    const file = /^file:[^?#]*$/.test(found.url) && fileURLToPath(found.url);
    if (!file || !isOwn(file, this.meta.dirname)) return found;
    if (!this.#imported.has(file)) this.#imported.set(file, versionOf(file));
    return this.#generation ? { ...found, url: `${found.url}?${this.#generation}` } : found;
  }

  #followImports() {
    if (this.#isHooked) return;
    this.#isHooked = true;
    const resolve = (specifier, context, next) => {
      const found = next(specifier, context);
      return [...context.conditions].includes('import') ? this.#current(found) : found;
    };
    if (Module.registerHooks) Module.registerHooks({ resolve });
    else afterResolving((found) => this.#current(found));
  }

  #checked(load) {
    return (specifier, ...rest) => {
      const name = this.#allowed && packageOf(`${specifier}`);
      if (name && !this.#allowed.includes(name)) {
        throw new Error(`The module '${name}' is not allowed. Allowed modules: ${this.#allowed.join(', ') || 'none'}.`);
      }
      return load(specifier, ...rest);
    };
  }
}

module.exports = { Modules };
