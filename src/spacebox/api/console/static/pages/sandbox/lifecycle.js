import { operate } from "../../api.js";
import { fill, h } from "../../dom.js";
import { button, confirmed, enable } from "../../parts/actions.js";

const WAKE_LABELS = { paused: "Resume", suspended: "Wake", stopped: "Start", failed: "Start" };

export function lifecycleButtons(box) {
  async function act(verb) {
    const done = operate("POST", `${box.path}:${verb}`);
    box.refresh();
    await done.finally(box.refresh);
  }

  async function stopIfSure() {
    const loss = h("p", {}, "Its processes end and their output is lost. Its disk is kept.");
    if (await confirmed("Stop this sandbox?", "Stop", loss)) await act("stop");
  }

  async function deleteIfSure() {
    const loss = h(
      "p",
      {},
      h("strong", {}, box.latest.name || box.latest.id),
      " loses its memory and its disk for good.",
    );
    if (!(await confirmed("Delete this sandbox?", "Delete", loss))) return;
    await operate("DELETE", box.path);
    if (location.hash.includes(box.latest.id)) location.hash = "#/sandboxes";
  }

  const wake = button("Wake", () => act(box.latest.state === "failed" ? "start" : "wake"));
  const offered = [
    [wake, Object.keys(WAKE_LABELS)],
    [button("Pause", () => act("pause"), { title: "Freeze it in memory" }), ["running"]],
    [
      button("Suspend", () => act("suspend"), { title: "Save it to disk, with its processes" }),
      ["running", "paused"],
    ],
    [button("Stop", stopIfSure), ["running", "paused", "suspended"]],
  ];

  return {
    element: h(
      "div.buttons",
      {},
      offered.map(([each]) => each),
      button("Delete", deleteIfSure, { class: "danger" }),
    ),
    update() {
      fill(wake, WAKE_LABELS[box.latest.state] ?? "Wake");
      for (const [each, states] of offered) enable(each, states.includes(box.latest.state));
    },
  };
}
