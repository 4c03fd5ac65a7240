import { get } from "../../api.js";
import { fill, h } from "../../dom.js";
import { clock } from "../../format.js";
import { poll } from "../../live.js";
import { badge, card, chips, clipped } from "../../parts/blocks.js";
import { table } from "../../parts/table.js";
import { deniedHosts } from "./denied-hosts.js";

const MAX_SHOWN = 200;
// The gateway keeps 4,096 decisions, so this many pages reach its latest.
const MAX_PAGES = 5;

function destination({ method, protocol, host, port, path }) {
  const where = `${port && host.includes(":") ? `[${host}]` : host}${port ? `:${port}` : ""}${path ?? ""}`;
  return clipped([protocol, method, where].filter(Boolean).join(" "), "code");
}

const COLUMNS = [
  ["Time", (each) => clock(each.created_at), "optional"],
  ["Verdict", (each) => badge(each.verdict)],
  ["Destination", destination, "fill"],
  ["Why", (each) => h("span.quiet.clip", { title: each.message }, why(each)), "optional"],
];

const why = ({ reason, rule, credentials }) =>
  [reason?.replaceAll("_", " ") ?? rule, ...credentials].join(" · ");

function describe(rule) {
  const host = rule.domain ?? rule.wildcard_domain ?? rule.ip ?? rule.cidr;
  const where = `${rule.protocol === "tcp" ? "tcp://" : ""}${host}${rule.ports ? `:${rule.ports}` : ""}`;
  return `${rule.methods ?? ""} ${where}${rule.path_prefix ?? ""}`.trim();
}

function policyLine({ default_action: otherwise, allow, deny }) {
  const allowed =
    otherwise === "allow" ? ["the public internet", ...allow.map(describe)] : allow.map(describe);
  return [
    h("span.quiet", {}, allowed.length ? "Allows" : "Allows nothing"),
    chips(allowed),
    deny.length > 0 && [h("span.quiet", {}, "Denies"), chips(deny.map(describe))],
  ];
}

export function networkCard(box) {
  let events = [];
  let summaryIsCurrent = false;
  const policy = h("div.policy");
  const decisions = table("Decisions", COLUMNS, (each) => each.sequence);
  const denied = deniedHosts(box, () => refreshPolicy());

  const refreshPolicy = poll(10, box.signal, async () => {
    const { egress } = await get(`${box.path}/network-policy`, box.signal);
    fill(policy, policyLine(egress));
    denied.setRules(egress.allow);
  });

  poll(2, box.signal, async () => {
    for (let turn = 0, more = true; more && turn < MAX_PAGES; turn++) {
      const page = await get(
        `${box.path}/egress-events?limit=1000&after=${events[0]?.sequence ?? 0}`,
        box.signal,
      );
      events = [...page.data.reverse(), ...events].slice(0, MAX_SHOWN);
      summaryIsCurrent &&= !page.data.some((each) => each.verdict === "denied");
      more = page.next_cursor !== null;
    }
    decisions.show(events, "It has not tried to reach anything.");
    if (!summaryIsCurrent) denied.setSummary(await get(`${box.path}/egress-summary`, box.signal));
    summaryIsCurrent = true;
  });

  decisions.element.classList.add("tall");
  decisions.element.tabIndex = 0;
  return { element: card("Egress", null, policy, denied.element, decisions.element) };
}
