// Steps through a collection by its cursors.

import { fill, h } from "../dom.js";
import { button, enable } from "./actions.js";

export function pager(size, onTurn) {
  let cursors = [];
  let next = null;
  const number = h("span.quiet");
  const newer = button("Newer", () => turn(cursors.slice(0, -1)), { class: "small" });
  const older = button("Older", () => turn([...cursors, next]), { class: "small" });
  const element = h("div.pager", { hidden: true }, number, newer, older);

  function turn(to) {
    cursors = to;
    enable(older, false);
    onTurn();
  }

  const query = () => new URLSearchParams({ limit: size, cursor: cursors.at(-1) ?? "" }).toString();

  /** `load` is given the query. Resolves to null if the page was turned meanwhile. */
  async function read(load) {
    const asked = cursors;
    const page = await load(query());
    if (asked !== cursors) return null;
    next = page.next_cursor;
    element.hidden = !next && !cursors.length;
    fill(number, `Page ${cursors.length + 1}`);
    enable(newer, cursors.length > 0);
    enable(older, next !== null);
    return page.data;
  }

  return { element, read, rewind: () => turn([]) };
}
