import { signIn } from "../api.js";
import { fill, h } from "../dom.js";
import { heading } from "../parts/blocks.js";

export function signInPage(onSignedIn) {
  // It has no name, so no form submission could carry it.
  const key = h("input", {
    id: "key",
    type: "password",
    autocomplete: "off",
    required: true,
    placeholder: "sbk_…",
  });
  const problem = h("p.problem", { role: "alert" });

  async function submit(event) {
    event.preventDefault();
    const offered = key.value;
    key.value = "";
    fill(problem);
    try {
      await signIn(offered);
      onSignedIn();
    } catch (error) {
      fill(problem, error.message);
    }
  }

  return h(
    "form.card.sign-in",
    { onsubmit: submit },
    heading("Sign in"),
    h("label", { for: "key" }, "API key"),
    key,
    problem,
    h("button.primary", {}, "Sign in"),
    h(
      "p.quiet",
      {},
      "On the server, ",
      h("code", {}, "spacebox env"),
      " prints one as SPACE_API_TOKEN.",
    ),
    !isSecureContext &&
      h("p.warning", {}, "This page is not HTTPS, so the key would travel unencrypted."),
  );
}
