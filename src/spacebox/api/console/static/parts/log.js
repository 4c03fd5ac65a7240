// Output as text. It keeps only the end and draws a few times a second, however much comes.

import { h } from "../dom.js";

// Text is kept in blocks, and only those in view are laid out: for binary junk that is slow.
const MAX_BLOCKS = 50;
const BLOCK_CHARACTERS = 2000;
const BLOCK_LINES = 40;
// A long one is taken in parts.
const LINE = /[^\n]{1,2000}\n?|\n/gu;
const DRAW_MS = 100;
// Colours are dropped. Any other escape sequence is shown as its characters, and does nothing.
const COLOUR = /\x1b\[[0-9;]{0,64}m/g;
const UNFINISHED = /(\r|\x1b(\[[0-9;]{0,64})?)$/;

const newBlock = () => ({ node: null, undrawn: [], characters: 0, lines: 0, isMidLine: false });

function isFull({ characters, lines, isMidLine }) {
  return characters >= BLOCK_CHARACTERS * (isMidLine ? 2 : 1) || lines >= BLOCK_LINES;
}

export function log(label) {
  const dropped = h("span.remark", { hidden: true }, "Earlier output is not shown.");
  const body = h("span.blocks");
  const element = h("pre.log", { tabindex: 0, role: "region", "aria-label": label }, dropped, body);
  const held = new Map();
  let blocks = [newBlock()];
  let hasDropped = false;
  let timer = null;

  function add(kind, text) {
    for (const [line] of text.matchAll(LINE)) {
      if (isFull(blocks.at(-1))) blocks.push(newBlock());
      if (blocks.length > MAX_BLOCKS) {
        blocks.shift();
        hasDropped = true;
      }
      const block = blocks.at(-1);
      const last = block.undrawn.at(-1);
      if (last?.kind === kind) last.text += line;
      else block.undrawn.push({ kind, text: line });
      block.isMidLine = !line.endsWith("\n");
      block.characters += line.length;
      block.lines += block.isMidLine ? 0 : 1;
    }
    timer ??= setTimeout(draw, DRAW_MS);
  }

  function draw() {
    timer = null;
    const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
    while (body.firstChild && body.firstChild !== blocks[0].node) body.firstChild.remove();
    for (const block of blocks) {
      block.node ??= body.appendChild(h("span"));
      block.node.append(
        ...block.undrawn.splice(0).map(({ kind, text }) => h(`span.${kind}`, {}, text)),
      );
    }
    dropped.hidden = !hasDropped;
    if (isAtEnd) element.scrollTop = element.scrollHeight;
  }

  function write(kind, piece) {
    const text = (held.get(kind) ?? "") + piece;
    const [rest = ""] = text.slice(-80).match(UNFINISHED) ?? [];
    const whole = text.slice(0, text.length - rest.length);
    held.set(kind, rest);
    add(kind, whole.replace(COLOUR, "").replace(/\r+\n?/g, "\n"));
  }

  /** Our own words. They look as no output can. */
  function remark(text) {
    for (const [kind, rest] of held) add(kind, rest.replace("\r", "\n"));
    held.clear();
    add("remark", `${text}\n`);
  }

  function clear() {
    blocks = [newBlock()];
    hasDropped = false;
    held.clear();
    draw();
  }

  return { element, write, remark, clear };
}
