// Shows the page that the address names. A page lives until its signal is aborted.

import { TOKEN, get, hasSession } from "./api.js";
import { fill, h } from "./dom.js";
import { poll } from "./live.js";
import { fleetPage } from "./pages/fleet.js";
import { sandboxPage } from "./pages/sandbox/page.js";
import { sandboxesPage } from "./pages/sandboxes.js";
import { signInPage } from "./pages/sign-in.js";
import { templatePage } from "./pages/template.js";
import { templatesPage } from "./pages/templates.js";
import { volumesPage } from "./pages/volumes.js";
import { showBar } from "./parts/bar.js";
import { heading } from "./parts/blocks.js";

const PAGES = [
  [/^(?:\/|\/sandboxes)?$/, "sandboxes", sandboxesPage],
  [/^\/sandboxes\/(sbx_[0-9a-f-]{36})$/, "sandboxes", sandboxPage],
  [/^\/volumes$/, "volumes", volumesPage],
  [/^\/templates$/, "templates", templatesPage],
  [/^\/templates\/(?!\.\.?$)([\w.-]+)$/, "templates", templatePage],
  [/^\/fleet$/, "fleet", fleetPage],
  [/(?:)/, null, () => [heading("No such page"), h("a", { href: "#/" }, "See the sandboxes")]],
];

const main = document.getElementById("page");
let shown = new AbortController();
let session = null;

function show() {
  shown.abort();
  shown = new AbortController();
  const { signal } = shown;
  const [path, query] = location.hash.slice(1).split(/\?(.*)/);
  const [pattern, section, page] = PAGES.find(([pattern]) => pattern.test(path));
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  main.replaceChildren();
  showBar(session, section);
  if (session) {
    const name = path.match(pattern)[1];
    fill(main, page({ signal, session, name, query: new URLSearchParams(query) }));
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  } else if (hasSession()) {
    poll(2, signal, async () => {
      session = await get("/session", signal);
      show();
    });
  } else {
    fill(main, signInPage(show)).querySelector("input").focus();
  }
}

function startOver() {
  session = null;
  document.getElementById("notices").replaceChildren();
  show();
}

addEventListener("hashchange", show);
addEventListener("signedout", startOver);
addEventListener("storage", ({ key }) => (key === TOKEN || key === null) && startOver());
addEventListener("keydown", (event) => {
  const field = main.querySelector("[aria-keyshortcuts='/']");
  const isTyping = event.target.matches("input, select");
  if (event.key !== "/" || event.ctrlKey || event.metaKey || isTyping || !field) return;
  event.preventDefault();
  field.focus();
});
show();
