import { getAll } from "../api.js";
import { h } from "../dom.js";
import { MIB, bytes, relative, shape } from "../format.js";
import { poll } from "../live.js";
import { badge, card, clipped, heading, meter, runtime } from "../parts/blocks.js";
import { table } from "../parts/table.js";

function memory({ used_memory_mib: used, memory_mib: all }) {
  return meter("Memory", used, all, `${bytes(used * MIB)} of ${bytes(all * MIB)}`);
}

const NODE_COLUMNS = [
  ["Node", (each) => [clipped(each.name), clipped(each.address, "span.quiet")]],
  ["State", (each) => [badge(each.state), each.crowded && badge("crowded")]],
  ["Runtime", (each) => [runtime(each), ` · ${each.arch}`], "optional"],
  [
    "vCPUs",
    ({ used_vcpu: used, vcpu }) => meter("vCPUs", used, vcpu, `${used} of ${vcpu}`),
    "optional",
  ],
  ["Memory", memory],
  ["VMs", (each) => each.live_sandboxes, "end"],
  ["Joined", (each) => relative(each.joined_at), "end optional"],
];

function readiness({ ready_slots: ready, min_ready_slots: least, max_ready_slots: most }) {
  return meter(
    "Ready",
    ready,
    most,
    `${ready} of ${least === most ? most : `${least} to ${most}`}`,
  );
}

const POOL_COLUMNS = [
  ["Template", (each) => clipped(each.template_name)],
  ["Size", shape],
  ["Sized", (each) => (each.target_ready_slots === null ? "by demand" : "fixed"), "optional"],
  ["Ready", (each) => (each.enabled ? readiness(each) : badge("disabled"))],
];

export function fleetPage({ signal, session }) {
  if (!session.operator) {
    const needed = [
      "These are the operator's. Sign in with an admin key of the organization ",
      h("code", {}, "default"),
      ".",
    ];
    return [heading("Nodes and pools"), h("p", {}, needed)];
  }
  const nodes = table("Nodes", NODE_COLUMNS, (each) => each.id);
  const pools = table("Warm pools", POOL_COLUMNS, (each) => each.id);
  poll(3, signal, async () => {
    const single =
      "No nodes. A single server has none: it runs its sandboxes itself. A cluster's are listed once they join.";
    nodes.show(await getAll("/admin/api/v1/nodes", signal), single);
    pools.show(
      await getAll("/admin/api/v1/warm-pools", signal),
      "No warm pools. Each sandbox starts a VM of its own.",
    );
  });
  return [
    heading("Nodes and pools"),
    h("div.stack", {}, card("Nodes", null, nodes.element), card("Warm pools", null, pools.element)),
  ];
}
