// What went wrong: with something that was asked for, or with keeping the page up to date.

import { fill, h } from "../dom.js";

const NOTICE_MS = 6000;
const MAX_NOTICES = 4;
const pollErrors = new Map();

/** A failure stays until it is dismissed. */
export function notify(text, { failed = false } = {}) {
  const dismiss = () => notice.remove();
  const notice = h(
    failed ? "div.notice.bad" : "div.notice",
    { role: failed && "alert" },
    h("span", {}, text),
    h("button.small", { "aria-label": "Dismiss", onclick: dismiss }, "×"),
  );
  const all = document.getElementById("notices");
  all.append(notice);
  if (all.children.length > MAX_NOTICES) all.firstChild.remove();
  if (!failed) setTimeout(dismiss, NOTICE_MS);
}

export function reportPollError(source, message) {
  if (message) pollErrors.set(source, message);
  else pollErrors.delete(source);
  const [first] = pollErrors.values();
  fill(document.getElementById("trouble"), first && `Not up to date: ${first}. Trying again.`);
}
