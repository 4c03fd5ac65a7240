// One sandbox. Nothing that this page asks by itself wakes the sandbox or keeps it awake.

import { get } from "../../api.js";
import { fill, h } from "../../dom.js";
import { shortId } from "../../format.js";
import { poll } from "../../live.js";
import { badge, heading, setTitle } from "../../parts/blocks.js";
import { commandsCard } from "./commands.js";
import { detailsCard } from "./details.js";
import { lifecycleButtons } from "./lifecycle.js";
import { networkCard } from "./network.js";
import { snapshotsCard } from "./snapshots.js";
import { usageCard } from "./usage.js";

export function sandboxPage({ signal: whileShown, name: id }) {
  const gone = new AbortController();
  const signal = AbortSignal.any([whileShown, gone.signal]);
  const [page, name, state, failure] = [
    h("div"),
    h("h1.clip"),
    h("span", { role: "status" }),
    h("pre.failure"),
  ];
  // What the cards share. `latest` is the sandbox as it was last seen.
  const box = { path: `/v1/sandboxes/${id}`, signal, latest: null, refresh: null };
  let parts = null;

  function build() {
    const all = [
      lifecycleButtons,
      commandsCard,
      networkCard,
      usageCard,
      detailsCard,
      snapshotsCard,
    ];
    parts = all.map((part) => part(box));
    const [buttons, commands, network, ...beside] = parts.map((part) => part.element);
    fill(
      page,
      h("div.heading", {}, name, state, buttons),
      failure,
      h("div.columns", {}, h("div.stack", {}, commands, network), h("div.stack", {}, beside)),
    );
  }

  box.refresh = poll(2, signal, async () => {
    const before = box.latest;
    try {
      box.latest = await get(box.path, signal);
    } catch (error) {
      if (error.status !== 404) throw error;
      gone.abort();
      fill(
        page,
        heading(before ? "This sandbox was deleted" : "No such sandbox"),
        h("a", { href: "#/" }, "See the others"),
      );
      return;
    }
    if (!parts) build();
    setTitle(box.latest.name || shortId(id));
    fill(name, box.latest.name || shortId(id));
    fill(state, badge(box.latest.state));
    fill(failure, box.latest.failure_message);
    for (const part of parts)
      part.update?.(before !== null && before.updated_at !== box.latest.updated_at);
  });
  return page;
}
