import { getAll } from "../api.js";
import { h } from "../dom.js";
import { bytes, relative } from "../format.js";
import { poll } from "../live.js";
import { chips, clipped, heading } from "../parts/blocks.js";
import { table } from "../parts/table.js";

const newest = ({ variants }) =>
  variants.toSorted((a, b) => Date.parse(b.built_at) - Date.parse(a.built_at))[0];

const COLUMNS = [
  ["Template", ({ name }) => h("a.clip", { href: `#/templates/${name}` }, name)],
  ["Description", ({ description }) => description && clipped(description), "fill optional"],
  ["Tags", ({ variants }) => chips(variants.flatMap((each) => each.tags)), "optional"],
  ["Size", (each) => newest(each) && bytes(newest(each).artifact_size_bytes), "end"],
  [
    "Built",
    (each) => (newest(each) ? relative(newest(each).built_at) : h("span.quiet", {}, "not yet")),
    "end",
  ],
];

export function templatesPage({ signal }) {
  const list = table("Templates", COLUMNS, (each) => each.name);
  poll(10, signal, async () => list.show(await getAll("/v1/templates", signal), "No templates."));
  return [heading("Templates"), h("div.card", {}, list.element)];
}
