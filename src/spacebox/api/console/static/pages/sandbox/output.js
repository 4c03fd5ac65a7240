// The output of one command at a time: the page's only stream.

import { fill, h } from "../../dom.js";
import { follow } from "../../live.js";
import { log } from "../../parts/log.js";

function decoded(base64) {
  const text = atob(base64);
  const data = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) data[index] = text.charCodeAt(index);
  return data;
}

/** Why the output can't be read now, if it can't. */
function whyUnreadable(command, state) {
  if (!command) return null;
  if (command.state === "pending") return "This command starts when its client attaches.";
  if (command.state === "revoked") return "This command's session was revoked.";
  if (state === "running") return null;
  if (["stopping", "stopped", "failed"].includes(state)) return "Output does not outlast the VM.";
  return `Output is kept in the sandbox, which is ${state}. Looking does not wake it.`;
}

export function outputView(box, onExit) {
  const text = log("Output");
  const hint = h("p.hint");
  let reading = null;
  let shownId = null;

  function read(id) {
    reading = new AbortController();
    const decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };
    let isFirst = true;

    function onEvent(event) {
      if (isFirst) text.clear();
      isFirst = false;
      if (event.type in decoders) {
        text.write(
          event.type,
          decoders[event.type].decode(decoded(event.data_base64), { stream: true }),
        );
      } else if (event.type === "skipped") {
        text.remark("Some output was skipped.");
      } else if (event.type === "process_exited") {
        text.remark(
          `Exit code ${event.exit_code}${event.reason === "exited" ? "" : ` (${event.reason})`}`,
        );
        onExit(id, event);
        return true;
      }
    }

    const signal = AbortSignal.any([box.signal, reading.signal]);
    follow(`${box.path}/processes/${id}/tail`, signal, onEvent, (error) =>
      text.remark(`No output: ${error.message}.`),
    );
  }

  function show(command, { reload = false } = {}) {
    const why = whyUnreadable(command, box.latest.state);
    if (reload || why || command?.id !== shownId) {
      reading?.abort();
      reading = null;
    }
    if (command?.id !== shownId) text.clear();
    shownId = command?.id;
    fill(hint, why);
    if (command && !why && !reading) read(command.id);
  }

  return { element: h("div", {}, text.element, hint), show };
}
