import { call, get, operate } from "../../api.js";
import { h } from "../../dom.js";
import { bytes, relative, shortId } from "../../format.js";
import { poll } from "../../live.js";
import { button, confirmed, perform } from "../../parts/actions.js";
import { badge, card, clipped } from "../../parts/blocks.js";
import { pager } from "../../parts/pager.js";
import { table } from "../../parts/table.js";

const nameOf = (snapshot) => snapshot.label || shortId(snapshot.id);

function summary(snapshot) {
  const kind = [snapshot.retention_tier, snapshot.snapshot_type].filter(Boolean).join(", ");
  const facts =
    snapshot.size_bytes === null
      ? badge(snapshot.state)
      : `${kind} · ${bytes(snapshot.size_bytes)}`;
  return [
    clipped(nameOf(snapshot)),
    h("div.quiet", {}, facts, " · ", relative(snapshot.created_at)),
    snapshot.failure_reason && clipped(snapshot.failure_reason, "span.problem"),
  ];
}

export function snapshotsCard(box) {
  async function take() {
    await operate("POST", `${box.path}:checkpoint`, { label: label.value || null });
    label.value = "";
    pages.rewind();
  }

  async function rollBack(snapshot) {
    const loss = h(
      "p",
      {},
      "All that the sandbox has done since ",
      h("strong", {}, nameOf(snapshot)),
      " is lost.",
    );
    if (!(await confirmed("Roll back?", "Roll back", loss))) return;
    const body = { snapshot_name: snapshot.id, auto_restart: box.latest.state === "running" };
    await operate("POST", `${box.path}:rollback`, body).finally(box.refresh);
  }

  async function remove(snapshot) {
    if (!(await confirmed("Delete this snapshot?", "Delete", h("p", {}, nameOf(snapshot))))) return;
    await call("DELETE", `/v1/snapshots/${snapshot.id}`).finally(refresh);
  }

  const tools = (each) => [
    each.size_bytes !== null &&
      button("Roll back", () => rollBack(each), {
        class: "small",
        "aria-label": `Roll back to ${nameOf(each)}`,
      }),
    button("Delete", () => remove(each), {
      class: "small danger",
      "aria-label": `Delete ${nameOf(each)}`,
    }),
  ];
  const list = table(
    "Snapshots",
    [
      ["Snapshot", summary, "fill"],
      ["Actions", tools, "end"],
    ],
    (each) => each.id,
  );
  const pages = pager(10, () => refresh());
  const label = h("input", {
    placeholder: "Label",
    "aria-label": "Label of the new snapshot",
    maxlength: 256,
  });
  const submit = h("button", {}, "Take snapshot");

  function onsubmit(event) {
    event.preventDefault();
    perform(submit, take);
  }

  const refresh = poll(10, box.signal, async () => {
    const found = await pages.read((page) => get(`${box.path}/snapshots?${page}`, box.signal));
    if (found) list.show(found, "None yet.");
  });

  list.element.classList.add("headless");
  return {
    element: card(
      "Snapshots",
      null,
      list.element,
      pages.element,
      h("form.entry", { onsubmit }, label, submit),
    ),
  };
}
