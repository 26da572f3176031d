// usage: node in_node.mjs SCRIPT. Gives LiteRT.js what it takes from a web worker, with URLs as local paths.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { runInThisContext } from "node:vm";

globalThis.self = globalThis;
globalThis.navigator ??= {};
globalThis.require = createRequire(import.meta.url);
globalThis.importScripts = (path) => {
  globalThis.__filename = resolve(path);
  globalThis.__dirname = dirname(resolve(path));
  runInThisContext(readFileSync(path, "utf8"));
};
globalThis.fetch = async (path) => new Response(readFileSync(decodeURIComponent(path)));
await import(pathToFileURL(process.argv[2]));
