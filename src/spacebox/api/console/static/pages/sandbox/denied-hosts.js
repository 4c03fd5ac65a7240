// The destinations that were denied and that one more rule would allow.

import { operate, request } from "../../api.js";
import { h } from "../../dom.js";
import { button, confirmed } from "../../parts/actions.js";
import { badge, clipped } from "../../parts/blocks.js";
import { notify } from "../../parts/notices.js";
import { table } from "../../parts/table.js";

const MAX_SHOWN = 100;
const MAX_ATTEMPTS = 10;

/** The guest chose the host, so it is only ever one exact name or address, and never a pattern. */
function ruleFor({ host, port, allow }) {
  const isAddress = /^\d+(\.\d+){3}$|:/.test(host);
  const rule = isAddress ? { ip: host } : { domain: host };
  // With no ports, a name means the web's two, but an address would mean all.
  if (port && (isAddress || allow !== host)) rule.ports = [port];
  if (allow.startsWith("tcp://")) rule.protocol = "tcp";
  return rule;
}

const canonical = (rule) => JSON.stringify(rule, Object.keys(rule).sort());

/** A policy is replaced whole, so only if nobody has changed it since it was read. */
async function addRule(box, rule) {
  for (let attempt = 1; ; attempt++) {
    const response = await request("GET", `${box.path}/network-policy`, { signal: box.signal });
    const policy = await response.json();
    if (policy.egress.allow.map(canonical).includes(canonical(rule))) return;
    policy.egress.allow.push(rule);
    const body = { network_policy: { mode: "set", policy } };
    try {
      return await operate("PATCH", box.path, body, { "if-match": response.headers.get("etag") });
    } catch (error) {
      if (error.status !== 412 || attempt === MAX_ATTEMPTS) throw error;
    }
  }
}

export function deniedHosts(box, onChange) {
  let [denials, rules] = [[], new Set()];

  async function allow(denial) {
    const rule = ruleFor(denial);
    const explanation = [
      h(
        "p",
        {},
        "The sandbox can then send anything that it holds there. This rule is added to its policy:",
      ),
      h("pre.rule", {}, JSON.stringify(rule)),
      rule.protocol && h("p.warning", {}, "Raw TCP is not inspected."),
    ];
    if (!(await confirmed("Allow this host?", "Allow", explanation))) return;
    await addRule(box, rule);
    notify(`Allowed ${denial.allow}`);
    onChange();
  }

  function allowButton(denial) {
    if (rules.has(canonical(ruleFor(denial)))) return badge("allowed");
    return button("Allow this host", () => allow(denial), {
      class: "small",
      "aria-label": `Allow this host: ${denial.allow}`,
    });
  }

  const columns = [
    ["Was denied", (each) => clipped(each.allow, "code"), "fill"],
    ["", allowButton, "end"],
  ];
  const list = table("Denied hosts", columns, (each) => canonical(ruleFor(each)));
  list.element.classList.add("short");
  list.element.hidden = true;

  function draw() {
    list.show(denials);
    list.element.hidden = !denials.length;
  }

  return {
    element: list.element,
    setRules(allowed) {
      rules = new Set(allowed.map(canonical));
      draw();
    },
    setSummary({ destinations }) {
      // A lookup that led to a connection is told of by that.
      const connected = new Set(destinations.filter((each) => each.port).map((each) => each.host));
      const allowable = destinations.filter(
        (each) => each.allow && (each.port || !connected.has(each.host)),
      );
      // Oldest first, so that a new denial moves no button from under the pointer.
      denials = [
        ...new Map(allowable.map((each) => [canonical(ruleFor(each)), each])).values(),
      ].slice(-MAX_SHOWN);
      draw();
    },
  };
}
