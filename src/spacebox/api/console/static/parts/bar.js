// The bar at the top: where to go, the theme, and who is signed in.

import { signOut } from "../api.js";
import { fill, h } from "../dom.js";
import { button } from "./actions.js";

const THEME = "spacebox.theme";
const SECTIONS = {
  sandboxes: "Sandboxes",
  volumes: "Volumes",
  templates: "Templates",
  fleet: "Nodes and pools",
};

function themePicker() {
  const apply = () => (document.documentElement.dataset.theme = picker.value);
  const picker = h(
    "select",
    { "aria-label": "Theme", onchange: () => localStorage.setItem(THEME, apply()) },
    ["System", "Light", "Dark"].map((name) => h("option", { value: name.toLowerCase() }, name)),
  );
  picker.value = localStorage.getItem(THEME) ?? "system";
  apply();
  return picker;
}

export function showBar(session, current) {
  const links = Object.entries(SECTIONS)
    .filter(([section]) => section !== "fleet" || session?.operator)
    .map(([section, name]) =>
      h("a", { href: `#/${section}`, "aria-current": section === current && "page" }, name),
    );
  fill(
    document.getElementById("bar"),
    h("span.brand", {}, h("img", { src: "/console/icon.svg", alt: "" }), "spacebox"),
    session && h("nav", { "aria-label": "Sections" }, links),
    h(
      "div.account",
      {},
      session && h("span.quiet.clip", { title: "Organization" }, session.organization),
      themePicker(),
      session && button("Sign out", signOut),
    ),
  );
}
