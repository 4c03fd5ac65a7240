import { get } from "../api.js";
import { fill, h } from "../dom.js";
import { MIB, bytes, relative, shape, shortId } from "../format.js";
import { poll } from "../live.js";
import { badge, chips, clipped, heading, pairs, runtime } from "../parts/blocks.js";
import { pager } from "../parts/pager.js";
import { table } from "../parts/table.js";

const PAGE_SIZE = 25;
const TYPING_MS = 200;
// A sandbox on its way to a state is listed under that state.
const STATES = {
  running: ["creating", "starting", "resuming", "restoring", "running"],
  paused: ["pausing", "paused"],
  suspended: ["suspending", "suspended"],
  stopped: ["stopping", "stopped"],
  failed: ["failed"],
};

const COLUMNS = [
  [
    "Sandbox",
    ({ id, name }) => h("a.clip", { href: `#/sandboxes/${id}`, title: name }, name || shortId(id)),
  ],
  [
    "State",
    ({ state, deletes_at: end }) => [
      badge(state),
      end && h("span.quiet", {}, " deletes ", relative(end)),
    ],
  ],
  ["Template", ({ template }) => clipped(template), "optional"],
  ["Size", (each) => shape(each.resolved_resources), "optional"],
  ["Runtime", runtime, "optional"],
  ["Metadata", ({ metadata }) => fewChips(pairs(metadata)), "optional"],
  ["Created", (each) => relative(each.created_at), "end"],
];

const fewChips = (texts) =>
  chips(texts.length > 3 ? [...texts.slice(0, 2), `+${texts.length - 2}`] : texts);

/** Words such as `team=search` ask for metadata, and the rest is looked for as it is. */
function filters(text, state) {
  const words = text.split(" ").filter(Boolean);
  const isPair = (word) => word.indexOf("=") > 0;
  return new URLSearchParams([
    ["search", words.filter((word) => !isPair(word)).join(" ")],
    ...words.filter(isPair).map((word) => ["metadata", word]),
    ...(STATES[state] ?? []).map((each) => ["state", each]),
  ]);
}

function totals({ usage, limits }) {
  const total = (label, name, format = String) =>
    h(
      "div.card",
      {},
      h("dt", {}, label),
      h(
        "dd",
        {},
        format(usage[name]),
        limits[name] !== null && h("span.quiet", {}, ` of ${format(limits[name])}`),
      ),
    );
  const size = (mib) => bytes(mib * MIB);
  return [
    total("Sandboxes", "sandboxes"),
    total("vCPUs", "vcpu"),
    total("Memory", "memory_mib", size),
    total("Storage", "storage_mib", size),
  ];
}

export function sandboxesPage({ signal, query }) {
  let typing;
  const search = h("input", {
    type: "search",
    value: query.get("q"),
    maxlength: 1024,
    placeholder: "Name, id, template or key=value",
    "aria-label": "Filter",
    "aria-keyshortcuts": "/",
    oninput() {
      clearTimeout(typing);
      typing = setTimeout(refilter, TYPING_MS);
    },
  });
  const state = h(
    "select",
    { "aria-label": "State", onchange: refilter },
    h("option", { value: "" }, "Any state"),
    Object.keys(STATES).map((name) => h("option", { selected: name === query.get("state") }, name)),
  );
  const list = table("Sandboxes", COLUMNS, (each) => each.id);
  const pages = pager(PAGE_SIZE, () => refresh());
  const usage = h("dl.totals");

  function refilter() {
    if (signal.aborted) return;
    const kept = new URLSearchParams(
      [
        ["q", search.value],
        ["state", state.value],
      ].filter(([, value]) => value),
    );
    history.replaceState(null, "", `#/sandboxes${kept.size ? `?${kept}` : ""}`);
    pages.rewind();
  }

  const refresh = poll(2, signal, async () => {
    const found = await pages.read((page) =>
      get(`/v1/sandboxes?${page}&${filters(search.value, state.value)}`, signal),
    );
    const none = ["No sandboxes here. ", h("code", {}, "spacebox create"), " makes one."];
    if (found) list.show(found, search.value || state.value ? "No sandbox matches." : none);
  });
  poll(5, signal, async () => fill(usage, totals(await get("/v1/organization", signal))));

  return [
    heading("Sandboxes", h("div.filters", { role: "search" }, search, state)),
    usage,
    h("div.card", {}, list.element, pages.element),
  ];
}
