// The one way in which anything gets onto the page. A string is only ever text.

// Controls, and the characters that reorder text or hide in it. Tabs and newlines are harmless.
const INVISIBLE =
  /[\0-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]/g;

export function visible(text) {
  return text.replace(INVISIBLE, (character) => {
    const code = character.charCodeAt(0);
    if (code < 0x20) return String.fromCharCode(0x2400 + code);
    return `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

/** Replaces the children, unless they are the same: that would lose the focus and a selection. */
export function fill(element, ...children) {
  const nodes = children
    .flat(Infinity)
    .filter((child) => isPresent(child) && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(visible(String(child)))));
  const before = element.childNodes;
  if (nodes.length !== before.length || nodes.some((node, i) => !node.isEqualNode(before[i]))) {
    element.replaceChildren(...nodes);
  }
  return element;
}

function configure(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isPresent(value))
      element.setAttribute(name, value === true ? "" : visible(`${value}`));
  }
  return fill(element, children);
}

/** `h("p.quiet", { title }, "text")`. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return configure(
    document.createElement(tag),
    { class: classes.join(" ") || null, ...attributes },
    children,
  );
}

export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return configure(element, attributes, children);
}
