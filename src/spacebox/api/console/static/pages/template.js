import { get } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, duration, relative, shape, shortDigest, shortId } from "../format.js";
import { follow, poll } from "../live.js";
import { badge, card, chips, clipped, heading } from "../parts/blocks.js";
import { log } from "../parts/log.js";
import { pager } from "../parts/pager.js";
import { table } from "../parts/table.js";

const RELEASE_COLUMNS = [
  ["Digest", (each) => h("code", { title: each.content_hash }, shortDigest(each.content_hash))],
  ["Tags", ({ tags }) => chips(tags), "fill"],
  ["Sandboxes get", (each) => shape(each.resources), "optional"],
  ["Architecture", ({ arch }) => arch, "optional"],
  ["Size", (each) => bytes(each.artifact_size_bytes), "end"],
  ["Built", (each) => relative(each.built_at), "end optional"],
];

const took = ({ created_at: from, completed_at: to }) =>
  to && duration((Date.parse(to) - Date.parse(from)) / 1000);

export function templatePage({ signal, name }) {
  const description = h("p.quiet.description");
  const releases = table("Releases", RELEASE_COLUMNS, (each) => each.content_hash);
  const cards = h(
    "div.stack",
    {},
    card("Releases", null, releases.element),
    buildsCard(name, signal),
  );

  poll(5, signal, async () => {
    const template = await get(`/v1/templates/${name}`, signal).catch((error) => {
      if (error.status !== 404) throw error;
    });
    fill(description, template ? template.description : "There is no such template.");
    cards.hidden = !template;
    releases.show(template?.variants ?? [], "Nothing has been built.");
  });
  return [heading(name), description, cards];
}

function buildsCard(name, signal) {
  const path = `/admin/api/v1/templates/${name}/builds`;
  const text = log("Build log");
  // Until a build is picked, the newest is shown.
  let [builds, pickedId, shownId, reading] = [[], null, null, null];

  function read(id) {
    reading?.abort();
    reading = new AbortController();
    text.clear();

    function onEvent({ type, text: piece, build }) {
      if (type === "log") return text.write("stdout", piece);
      text.remark(`The build ${build.state === "canceled" ? "was canceled" : build.state}.`);
      if (build.error) text.write("stderr", `${build.error}\n`);
      refresh();
      return true;
    }

    follow(`${path}/${id}/logs`, AbortSignal.any([signal, reading.signal]), onEvent, (error) =>
      text.remark(error.message),
    );
  }

  function draw() {
    const id = pickedId ?? builds[0]?.job_id;
    if (id && id !== shownId) read(id);
    shownId = id;
    text.element.hidden = !id;
    list.show(builds, "No builds in the last 7 days. Built-in templates have none.");
  }

  function picker({ job_id: id }) {
    function onclick() {
      pickedId = id;
      draw();
    }
    return [
      h("button.pick", { onclick }, shortId(id)),
      id === shownId && h("span.shown", {}, "shown below"),
    ];
  }

  const columns = [
    ["Build", picker],
    ["State", ({ state }) => badge(state)],
    [
      "Result",
      (each) => clipped(each.error ?? shortDigest(each.content_hash), "code"),
      "fill optional",
    ],
    ["Took", took, "end optional"],
    ["Started", (each) => relative(each.created_at), "end"],
  ];
  const list = table("Builds", columns, (each) => each.job_id);
  const pages = pager(10, () => refresh());
  const refresh = poll(3, signal, async () => {
    const load = (page) =>
      get(`${path}?${page}`, signal).catch((error) => {
        if (error.status >= 400 && error.status < 429) return { data: [], next_cursor: null };
        throw error;
      });
    builds = (await pages.read(load)) ?? builds;
    draw();
  });
  text.element.classList.add("tall");
  return card("Builds", null, list.element, pages.element, text.element);
}
