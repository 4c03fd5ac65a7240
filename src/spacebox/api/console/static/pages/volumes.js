import { get } from "../api.js";
import { h } from "../dom.js";
import { MIB, MODES, bytes, relative, shortId } from "../format.js";
import { poll } from "../live.js";
import { badge, clipped, heading } from "../parts/blocks.js";
import { table } from "../parts/table.js";

function heldBy({ holders: [first], holder_count: count }) {
  if (!first) return h("span.quiet", {}, "free");
  const { sandbox_id: id, sandbox_state: state, permissions } = first;
  const link = h("a", { href: `#/sandboxes/${id}` }, shortId(id));
  const rest = count > 1 ? ` and ${count - 1} more` : ` ${MODES[permissions]}`;
  return [badge(state), " ", link, rest];
}

const lostWrites = ({ writes_lost_since: since, writes_lost_until: until }) =>
  since &&
  h("span.warning", {}, "A node was lost ", relative(until), " with the writes since ", relative(since));

const COLUMNS = [
  ["Volume", ({ name }) => clipped(name)],
  ["Held by", heldBy],
  ["Notes", lostWrites, "fill"],
  ["Used", (each) => bytes(each.used_bytes), "end optional"],
  ["Size", (each) => bytes(each.size_mib * MIB), "end"],
  ["Created", (each) => relative(each.created_at), "end optional"],
];

async function allVolumes(signal) {
  const found = [];
  for (let after = ""; after !== null;) {
    const page = await get(`/v1/volumes?${new URLSearchParams({ after })}`, signal);
    found.push(...page.volumes);
    after = page.next_after;
  }
  return found;
}

export function volumesPage({ signal }) {
  const list = table("Volumes", COLUMNS, (each) => each.volume_id);
  poll(5, signal, async () => list.show(await allVolumes(signal), "No volumes."));
  return [heading("Volumes"), h("div.card", {}, list.element)];
}
