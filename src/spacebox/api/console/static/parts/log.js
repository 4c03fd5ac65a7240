// Output as text. It keeps only the end and draws a few times a second, however much comes.

import { h } from "../dom.js";

const MOST_CHARACTERS = 100_000;
const MOST_LINES = 2000;
const DRAW_MS = 100;
// Colours are dropped. Any other escape sequence is shown as its characters, and does nothing.
const COLOUR = /\x1b\[[0-9;]{0,64}m/g;
const UNFINISHED = /(\r|\x1b(\[[0-9;]{0,64})?)$/;

/** The most of the end of `text` that fits, and its number of lines. */
function fitting(text, characters, lines) {
  const end = text.slice(Math.max(0, text.length - characters));
  let count = 0;
  for (let at = end.length; at > 0 && (at = end.lastIndexOf("\n", at - 1)) >= 0; count++) {
    if (count === lines) return [end.slice(at + 1), count];
  }
  return [end, count];
}

export function log(label) {
  const dropped = h("span.remark", { hidden: true }, "Earlier output is not shown.\n");
  const body = h("span");
  const element = h("pre.log", { tabindex: 0, role: "region", "aria-label": label }, dropped, body);
  const held = new Map();
  let pieces = [];
  let timer = null;
  let delay = DRAW_MS;

  function add(kind, text) {
    const last = pieces.at(-1);
    if (last?.kind === kind && !last.node) last.text += text;
    else if (text) pieces.push({ kind, text });
    timer ??= setTimeout(draw, delay);
  }

  function trim() {
    let [characters, lines, first] = [MOST_CHARACTERS, MOST_LINES, pieces.length];
    while (first > 0 && characters > 0 && lines > 0) {
      const piece = pieces[--first];
      const [text, count] = fitting(piece.text, characters, lines);
      characters -= text.length;
      lines -= Math.max(count, 1);
      if (text.length < piece.text.length) {
        piece.node?.remove();
        pieces[first] = { kind: piece.kind, text };
        dropped.hidden = false;
        break;
      }
    }
    if (first > 0) dropped.hidden = false;
    for (const piece of pieces.splice(0, first)) piece.node?.remove();
  }

  function draw() {
    timer = null;
    const began = performance.now();
    const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
    trim();
    pieces.reduceRight((following, piece) => {
      piece.node ??= body.insertBefore(h(`span.${piece.kind}`, {}, piece.text), following);
      return piece.node;
    }, null);
    const height = element.scrollHeight;
    if (isAtEnd) element.scrollTop = height;
    // Binary junk is slow to lay out. Whatever comes, most of the tab's time stays free.
    delay = Math.max(DRAW_MS, 4 * (performance.now() - began));
  }

  function write(kind, piece) {
    const text = (held.get(kind) ?? "") + piece;
    const [rest = ""] = text.slice(-80).match(UNFINISHED) ?? [];
    held.set(kind, rest);
    add(
      kind,
      text
        .slice(0, text.length - rest.length)
        .replace(COLOUR, "")
        .replace(/\r+\n?/g, "\n"),
    );
  }

  /** Our own words. They look as no output can. */
  function remark(text) {
    for (const [kind, rest] of held) add(kind, rest.replace("\r", "\n"));
    held.clear();
    add("remark", `${text}\n`);
  }

  function clear() {
    pieces = [];
    held.clear();
    body.replaceChildren();
    dropped.hidden = true;
  }

  return { element, write, remark, clear };
}
