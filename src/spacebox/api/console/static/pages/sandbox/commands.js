import { call, get } from "../../api.js";
import { h } from "../../dom.js";
import { commandLine, relative } from "../../format.js";
import { poll } from "../../live.js";
import { button, perform } from "../../parts/actions.js";
import { badge, card } from "../../parts/blocks.js";
import { pager } from "../../parts/pager.js";
import { table } from "../../parts/table.js";
import { outputView } from "./output.js";

const MAX_COMMAND_LENGTH = 2000;
const WAKE = { prefer: "wake" };

export function commandsCard(box) {
  let commands = [];
  // Until a command is picked, the newest is shown.
  let picked = null;
  // An exit is known only once the command's output has been read.
  const exits = new Map();
  const output = outputView(box, (id, exit) => {
    exits.set(id, exit);
    draw();
  });
  const current = () => picked ?? commands[0];

  function status({ id, state }) {
    const exit = state !== "pending" && exits.get(id);
    if (exit)
      return badge(
        exit.reason === "exited" ? `exit ${exit.exit_code}` : exit.reason,
        exit.exit_code ? "bad" : "good",
      );
    // A sleeping guest can't be asked which of its commands still run.
    if (state === "open") return badge(box.latest.state === "running" ? "running" : "started");
    return badge(state === "closed" ? "ended" : state);
  }

  function pick(command) {
    picked = command;
    draw();
  }

  function picker(each) {
    const text = commandLine(each.command).slice(0, MAX_COMMAND_LENGTH);
    return h(
      "button.pick.clip",
      { title: text, "data-id": each.id, onclick: () => pick(each) },
      text,
    );
  }

  const isRunning = (each) =>
    each.state === "open" && box.latest.state === "running" && !exits.has(each.id);
  const kill = ({ id }) =>
    call("POST", `${box.path}/processes/${id}:kill`, { headers: WAKE }).finally(refresh);
  const columns = [
    [
      "Command",
      (each) => [picker(each), each.id === current()?.id && h("span.shown", {}, "shown below")],
      "fill",
    ],
    [
      "Actions",
      (each) => isRunning(each) && button("Kill", () => kill(each), { class: "small danger" }),
      "end",
    ],
    ["State", status],
    ["Started", (each) => relative(each.created_at), "end optional"],
  ];
  const list = table("Commands", columns, (each) => each.id);
  const pages = pager(50, () => refresh());

  function draw() {
    picked = commands.find((each) => each.id === picked?.id) ?? picked;
    list.show(commands, "No commands yet.");
    output.show(current());
  }

  const refresh = poll(2, box.signal, async () => {
    const state = box.latest.state;
    const found = await pages.read((page) => get(`${box.path}/sessions?${page}`, box.signal));
    if (!found || state !== box.latest.state) return;
    commands = found.filter((each) => each.command);
    draw();
  });

  function update(hasChanged) {
    if (!hasChanged) return;
    // A rollback can bring a command back to life.
    if (box.latest.state === "running") exits.clear();
    output.show(current(), { reload: true });
    refresh();
  }

  const form = runBox(async (command) => {
    const { process_id: id } = await call("POST", `${box.path}/commands`, {
      body: { command, start: true },
      headers: WAKE,
    });
    pick({ id, state: "open" });
    pages.rewind();
    box.refresh();
  });
  list.element.classList.add("headless", "short");
  return {
    element: card("Commands", null, list.element, pages.element, output.element, form),
    update,
  };
}

function runBox(run) {
  const earlier = [];
  let back = 0;

  function onkeydown(event) {
    const step = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (!step || back + step < 0 || back + step > earlier.length) return;
    event.preventDefault();
    back += step;
    line.value = earlier[earlier.length - back] ?? "";
  }

  function onsubmit(event) {
    event.preventDefault();
    const text = line.value;
    perform(submit, async () => {
      await run(["sh", "-c", text]);
      earlier.push(text);
      back = 0;
      if (line.value === text) line.value = "";
    });
  }

  const line = h("input.mono", {
    required: true,
    placeholder: "Run a command with sh -c",
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
    "aria-label": "Command",
    "aria-keyshortcuts": "/",
    onkeydown,
  });
  const submit = h("button.primary", {}, "Run");
  return h("form.entry", { onsubmit }, line, submit);
}
