// One value over the last two minutes.

import { fill, h, svg } from "../dom.js";

const SPAN_MS = 120_000;
// Samples further apart than this are not joined: nobody was looking, or there was no VM.
const GAP_MS = 8000;
const HEIGHT = 100;
const WIDTH = 300;

export function plot(label, format) {
  let samples = [];
  const [now, scale] = [h("strong"), h("span.quiet")];
  const [area, line] = [svg("path", { class: "area" }), svg("path", { class: "line" })];
  const frame = {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  const rules = svg("path", {
    class: "rules",
    d: [0, 50, 100].map((y) => `M0 ${y}H${WIDTH}`).join(""),
  });
  const caption = h("figcaption", {}, h("span", {}, label), now, scale);
  const element = h(
    "figure.plot",
    { "aria-label": label },
    caption,
    svg("svg", frame, rules, area, line),
  );

  /** `value` is null when there is nothing to measure. The scale grows past `full` if it must. */
  function add(value, full) {
    const time = Date.now();
    samples = samples.filter((each) => each.time > time - SPAN_MS);
    if (value !== null) samples.push({ time, value });
    const top = Math.max(full, ...samples.map((each) => each.value));
    const runs = [];
    samples.forEach((each, index) => {
      if (!index || each.time - samples[index - 1].time > GAP_MS) runs.push([]);
      runs
        .at(-1)
        .push([WIDTH * (1 - (time - each.time) / SPAN_MS), HEIGHT * (1 - each.value / top)]);
    });
    const path = (run) => `M${run.join("L")}h0`;
    line.setAttribute("d", runs.map(path).join(""));
    area.setAttribute("d", runs.map((run) => `${path(run)}V${HEIGHT}H${run[0][0]}Z`).join(""));
    fill(now, value === null ? "–" : format(value));
    fill(scale, `scale ${format(top)}`);
  }

  return { element, add };
}
