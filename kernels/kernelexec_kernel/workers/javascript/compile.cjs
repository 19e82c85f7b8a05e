// Rewrites a cell as an async function whose declarations are globals. Every line keeps its number.
// `$kx` is the object that `evaluate.cjs` provides.
'use strict';
const { stripTypeScriptTypes } = require('node:module');
const { acorn, quietly } = require('./internals.cjs');
const { Array, JSON, Object } = globalThis;

const SYNTAX = {
  ecmaVersion: 'latest',
  allowAwaitOutsideFunction: true,
  allowImportExportEverywhere: true,
  allowReturnOutsideFunction: true,
  preserveParens: true,
};
const HALT_IF_STOPPED = 'if ($kx.stopped) await $kx.never;';
const lineBreaks = (text) => text.replace(/[^\n\r\u2028\u2029]/g, '');
const nameOf = (node) => node.name ?? node.value;

function stripTypes(code) {
  try {
    return quietly(() => stripTypeScriptTypes(code));
  } catch (refusal) {
    try {
      // Enums and the like need this mode, which moves lines and which not every Node has.
      return quietly(() => stripTypeScriptTypes(code, { mode: 'transform' }));
    } catch {
      const line = /^\S*:(\d+)$/m.exec(refusal.stack)?.[1];
      throw Object.assign(refusal, line && { loc: { line } });
    }
  }
}

function parse(code) {
  if (/^\s*\{/.test(code) && code.trimEnd().endsWith('}')) {
    try {
      return [`(${code})`, acorn.parse(`(${code})`, SYNTAX)];
    } catch {
      // A block, then, and not an object.
    }
  }
  return [code, acorn.parse(code, SYNTAX)];
}

function boundNames(pattern) {
  if (!pattern) return [];
  if (pattern.type === 'Identifier') return [pattern.name];
  const parts = pattern.properties ?? pattern.elements ?? [pattern.left ?? pattern.argument ?? pattern.value];
  return parts.flatMap(boundNames);
}

class Rewriter {
  names = [];
  imports = [];
  /** Function declarations run first, in a function of their own. */
  hoisted = '';
  #hoistedUpTo = 0;
  #output = '';
  #position = 0;

  constructor(code) {
    this.code = code;
    this.mayExit = /\bexit\b/.test(code);
  }

  program({ body }) {
    const last = body.findLast((node) => node.type !== 'EmptyStatement');
    for (const node of body) {
      if (node === last && node.type === 'ExpressionStatement') this.#result(node);
      else this.#topLevel(node);
    }
    this.#insert(this.code.length, '');
    return this.#output;
  }

  // Edits are made in the order of the source.
  #insert(at, text) {
    this.#output += this.code.slice(this.#position, at) + text;
    this.#position = at;
  }

  #replace(start, end, text) {
    this.#insert(start, text + lineBreaks(this.code.slice(start, end)));
    this.#position = end;
  }

  #result({ start, expression }) {
    // An assigned promise is being kept for later, so it is not waited for.
    this.#insert(start, expression.type === 'AssignmentExpression' ? ';return $kx.unlessPromise(' : ';return (');
    this.#visit(expression, null, null);
    this.#insert(expression.end, ')');
  }

  #topLevel(node) {
    if (node.type === 'ImportDeclaration') return this.#import(node);
    if (node.type.startsWith('Export')) return this.#export(node);
    if (node.type === 'FunctionDeclaration') return this.#hoist(node);
    if (node.type === 'VariableDeclaration' && !node.kind.includes('using')) return this.#declare(node, null);
    if (node.type !== 'ClassDeclaration') return this.#visit(node, null, null);
    this.names.push(node.id.name);
    this.#insert(node.start, `;${node.id.name} = `);
    this.#visit(node, null, null);
    this.#insert(node.end, ';');
  }

  #import({ start, end, source, specifiers, attributes = [] }) {
    const bindings = specifiers.map(({ type, local, imported }) => ({
      local: local.name,
      imported: imported ? nameOf(imported) : type === 'ImportDefaultSpecifier' ? 'default' : null,
    }));
    const given = Object.fromEntries(attributes.map(({ key, value }) => [nameOf(key), value.value]));
    this.imports.push({ specifier: source.value, attributes: given, bindings });
    this.#replace(start, end, ';');
  }

  /** Nothing imports a cell, so `export` means nothing. */
  #export({ start, end, declaration }) {
    if (!declaration) return this.#replace(start, end, ';');
    const declares = declaration.type.endsWith('Declaration') && declaration.id !== null;
    this.#replace(start, declaration.start, declares ? ';' : ';void (');
    if (declares) return this.#topLevel(declaration);
    this.#visit(declaration, null, null);
    this.#insert(declaration.end, ');');
  }

  #hoist(node) {
    this.names.push(node.id.name);
    this.#insert(node.start, ';');
    const before = this.#output;
    this.#output = '';
    this.#replace(node.id.start, node.id.end, '');
    for (const part of [...node.params, node.body]) this.#visit(part, node, node);
    this.#insert(node.end, '');
    this.hoisted += `${lineBreaks(this.code.slice(this.#hoistedUpTo, node.start))}${node.id.name} = ${this.#output};`;
    this.#hoistedUpTo = node.end;
    this.#output = before + lineBreaks(this.#output);
  }

  #declare(node, parent) {
    const { kind, declarations, start, end } = node;
    const names = declarations.flatMap(({ id }) => boundNames(id));
    const inLoopHead = parent?.init === node || parent?.left === node;
    this.names.push(...names);
    this.#replace(start, start + kind.length, inLoopHead ? '' : '{void (');
    for (const declaration of declarations) {
      this.#visit(declaration, node, null);
      if (kind === 'let' && !declaration.init) this.#insert(declaration.end, ' = void 0');
    }
    const seal = kind === 'const' ? `$kx.seal(${JSON.stringify(names)})` : '';
    if (!inLoopHead) this.#replace(declarations.at(-1).end, end, `);${seal}}`);
  }

  /** `owner` is the innermost function, or null. */
  #visit(node, parent, owner) {
    const canAwait = !owner || owner.async;
    if (node.type === 'VariableDeclaration' && node.kind === 'var' && !owner) return this.#declare(node, parent);
    if (node.type === 'MetaProperty' && node.meta.name === 'import') {
      return this.#replace(node.start, node.end, '$kx.meta');
    }
    if (node.type === 'ImportExpression') this.#insert(node.start, '$kx.');
    // A stopped cell halts wherever it could resume. Wrapping the promise instead would reorder callbacks.
    if (node.type === 'AwaitExpression') this.#insert(node.start, '$kx.same($kx.keep(');
    const isLoopBody = parent?.type === 'ForOfStatement' && parent.await && parent.body === node;
    if (isLoopBody) this.#insert(node.start, `{${HALT_IF_STOPPED}`);
    if (node.type === 'BlockStatement' && (parent?.type === 'CatchClause' || parent?.finalizer === node)) {
      this.#insert(node.start + 1, canAwait ? HALT_IF_STOPPED : this.mayExit ? '$kx.continueExit();' : '');
    }
    const inner = /Function|StaticBlock/.test(node.type) ? node : owner;
    const children = Object.values(node).flatMap((value) => (Array.isArray(value) ? value : [value]));
    let reached = 0;
    for (const child of children.filter((each) => each?.type).sort((a, b) => a.start - b.start || b.end - a.end)) {
      if (child.start >= reached) this.#visit(child, node, inner); // A shorthand property is there twice.
      if (child.end > reached) reached = child.end;
    }
    if (isLoopBody) this.#insert(node.end, '}');
    if (node.type === 'AwaitExpression') this.#insert(node.end, ') ? await $kx.never : $kx.take())');
  }
}

/** `protect` runs the TypeScript stripper, whose WebAssembly fails for good once a call to it has been terminated. */
function compile(source, language, protect) {
  const plain = source.replace(/^#!.*/, '');
  const [code, tree] = parse(language === 'typescript' ? protect(() => stripTypes(plain)) : plain);
  const rewriter = new Rewriter(code);
  const body = rewriter.program(tree);
  const mode = tree.body.some((node) => node.directive === 'use strict') ? "'use strict';" : '';
  const { names, imports, hoisted } = rewriter;
  return { names, imports, hoisted: hoisted && `() => {${mode}${hoisted}}`, body: `async () => {${mode}${body}\n}` };
}

module.exports = { compile };
