// The only way that the console makes elements. A string always becomes text.

/**
 * @typedef {Node | string | number | false | null | undefined | unknown[]} Content
 * @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes
 */

/** @type {(content: unknown[]) => (Node | string)[]} */
const nodes = (content) =>
  content
    .flat(Infinity)
    .filter((it) => it || it === 0)
    .map((it) => (it instanceof Node ? it : String(it)));

/** @type {<E extends Element>(element: E, attributes: Attributes, content: Content[]) => E} */
function build(element, attributes, content) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.replace(/^on/, ""), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...nodes(content));
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes] A function listens for its event
 * @param {Content[]} content
 */
export const h = (tag, attributes = {}, ...content) => build(document.createElement(tag), attributes, content);

/** @type {(tag: keyof SVGElementTagNameMap, attributes: Attributes, ...content: Content[]) => SVGElement} */
export const svg = (tag, attributes, ...content) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, content);

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {(element: Element) => string} */
const identity = (it) => [it.tagName, it.id || it.getAttribute("href") || it.ariaLabel || it.textContent].join();

/**
 * Replaces what `parent` holds. What the reader had opened or focused stays so.
 * @type {(parent: Element, ...content: Content[]) => void}
 */
export function fill(parent, ...content) {
  const active = document.activeElement;
  const focused = active && active !== parent && parent.contains(active) && identity(active);
  const opened = new Set([...parent.querySelectorAll("details[id][open]")].map((it) => it.id));
  parent.replaceChildren(...nodes(content));
  for (const details of parent.querySelectorAll("details")) details.open ||= opened.has(details.id);
  if (!focused) return;
  const same = [...parent.querySelectorAll("a, button, summary, [tabindex]")].find((it) => identity(it) === focused);
  const next = same ?? parent.querySelector("a, button");
  if (next instanceof HTMLElement) next.focus({ preventScroll: true });
}
