// Buttons that do something on the server, and the question before those that can't be undone.

import { h } from "../dom.js";
import { notify } from "./notices.js";

/** Not `disabled`, which would throw the keyboard's focus away. */
export const enable = (control, isEnabled) =>
  control.setAttribute("aria-disabled", String(!isEnabled));

const busy = new WeakSet();

export async function perform(control, action) {
  if (busy.has(control) || control.getAttribute("aria-disabled") === "true") return;
  busy.add(control);
  const pulse = control.animate(
    { opacity: [1, 0.45, 1] },
    { duration: 1200, iterations: Infinity },
  );
  try {
    await action();
  } catch (error) {
    if (error.status !== 401) notify(error.message, { failed: true });
  } finally {
    pulse.cancel();
    busy.delete(control);
  }
}

export function button(label, action, attributes = {}) {
  const control = h(
    "button",
    { type: "button", ...attributes, onclick: () => perform(control, action) },
    label,
  );
  return control;
}

/** Resolves to whether the answer was yes. Cancel has the focus. */
export function confirmed(question, verb, ...explanation) {
  const dialog = h(
    "dialog",
    { "aria-labelledby": "question" },
    h("h2", { id: "question" }, question),
    explanation,
    h(
      "div.buttons",
      {},
      h("button", { autofocus: true, onclick: () => dialog.close() }, "Cancel"),
      h("button.primary", { onclick: () => dialog.close("yes") }, verb),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}
