// Small pieces that several pages share.

import { h, visible } from "../dom.js";

const TONES = {
  good: ["running", "allowed", "succeeded", "ready", "exit 0"],
  bad: ["failed", "denied", "lost"],
  resting: ["paused", "suspended"],
  over: ["stopped", "deleted", "canceled", "ended", "revoked", "disabled", "started"],
};

/** Any other state is one on the way to somewhere. */
export function badge(
  state,
  tone = Object.keys(TONES).find((each) => TONES[each].includes(state)),
) {
  return h(`span.badge.${tone ?? "moving"}`, {}, state);
}

export function setTitle(text) {
  document.title = `${visible(text)} · spacebox`;
}

export function heading(text, ...beside) {
  setTitle(text);
  return h("div.heading", {}, h("h1", {}, text), beside);
}

export function card(title, tools, ...content) {
  return h(
    "section.card",
    { "aria-label": title },
    h("header", {}, h("h2", {}, title), tools),
    content,
  );
}

/** One line, with all of it under the pointer. */
export const clipped = (text, tag = "span") => h(`${tag}.clip`, { title: text }, text);

export function chips(texts) {
  return h(
    "span.chips",
    {},
    texts.map((text) => clipped(text, "span.chip")),
  );
}

export const pairs = (metadata) =>
  Object.entries(metadata).map(([key, value]) => `${key}=${value}`);

export function meter(label, value, max, text) {
  return h("span.meter", {}, h("progress", { value, max: max || 1, "aria-label": label }), text);
}

export function runtime({ runtime, accelerator }) {
  if (!runtime) return null;
  if (accelerator === "kvm") return `${runtime} · kvm`;
  const title = "No hardware virtualisation: the jail is the only security boundary";
  return [`${runtime} · `, h("span.warning", { title }, "emulated")];
}
