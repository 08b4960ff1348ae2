// Runs the worker of Perfetto's UI outside a browser: requests on standard input, replies out.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const folder = process.argv[2];

class XMLHttpRequest {
  open(method, name) {
    this.response = fs.readFileSync(path.join(folder, path.basename(name)));
  }
  send() {}
}

const worker = {
  ...{ XMLHttpRequest, Uint8Array, TextDecoder, performance, setTimeout, crypto },
  console: new console.Console(process.stderr),
  location: { href: "engine_bundle.js" },
  WorkerGlobalScope: class {},
};
worker.self = worker;
vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

const replies = [];
const port = { postMessage: (reply) => replies.push(Buffer.from(reply)) };
worker.onmessage({ data: port });
setTimeout(() => {
  port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) });
  process.stdout.write(Buffer.concat(replies));
});
