// `require` and `import` for cells, which resolve as they would for a file in the workspace.
'use strict';
const Module = require('node:module');
const path = require('node:path');
const process = require('node:process');
const { pathToFileURL } = require('node:url');
const { Error, Object, SyntaxError } = globalThis;

/** The package or built-in module that a specifier names, or null for a file of the session's own. */
function packageOf(specifier) {
  const name = specifier.split('node_modules/').at(-1);
  if (name === specifier && /^(\.|\/|file:)/.test(name)) return null;
  return /^(?:node:)?((?:@[^/]*\/)?[^/]*)/.exec(name)[1];
}

class Modules {
  #allowed;
  #import;

  constructor(workspace, allowed) {
    const filename = path.join(workspace, '[cell]');
    const importer = new Module(filename);
    importer._compile('module.exports = (specifier, options) => import(specifier, options)', filename);
    this.#import = importer.exports;
    this.#allowed = allowed;
    this.meta = { url: pathToFileURL(filename).href, filename, dirname: workspace };

    const plain = Module.createRequire(filename);
    const module = new Module(filename);
    const require = Object.assign(this.#checked(plain), plain, { main: module });
    this.globals = { require, module, exports: module.exports, __filename: filename, __dirname: workspace };
    process.getBuiltinModule &&= this.#checked(process.getBuiltinModule);
  }

  async import(specifier, options) {
    return this.#checked(this.#import)(`${specifier}`, options);
  }

  /** The names and values that an import statement declares. */
  async bind({ specifier, attributes, bindings }) {
    const namespace = await this.import(specifier, { with: attributes });
    return bindings.map(({ local, imported }) => {
      if (imported === null) return [local, namespace];
      if (imported in namespace) return [local, namespace[imported]];
      throw new SyntaxError(`The module '${specifier}' has no export named '${imported}'`);
    });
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
