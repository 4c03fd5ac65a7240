// A table that changes only the cells that differ, so that focus and selections outlast a refresh.

import { fill, h } from "../dom.js";

/** `columns` are [title, item => content, class]. A cell's handlers may be from an earlier call. */
export function table(label, columns, key) {
  const body = h("tbody");
  const empty = h("p.empty", {}, "Loading…");
  const titles = columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title));
  const grid = h(
    "table",
    { "aria-label": label, hidden: true },
    h("thead", {}, h("tr", {}, titles)),
    body,
  );
  let rows = new Map();

  function show(items, ifEmpty) {
    const newRow = () =>
      h(
        "tr",
        {},
        columns.map(([, , kind]) => h("td", { class: kind })),
      );
    const before = rows;
    rows = new Map(items.map((item) => [key(item), before.get(key(item)) ?? newRow()]));
    for (const [id, row] of before) if (!rows.has(id)) row.remove();
    items.forEach((item, index) => {
      const row = rows.get(key(item));
      columns.forEach(([, content], column) => fill(row.cells[column], content(item)));
      if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
    });
    grid.hidden = !items.length;
    empty.hidden = !grid.hidden;
    fill(empty, grid.hidden && ifEmpty);
  }

  return { element: h("div.table", {}, grid, empty), show };
}
