// Fields and forms. Each field is named after its field in the API.

import { h } from "../lib/dom.js";

/**
 * @import { Attributes, Content } from "../lib/dom.js"
 * @typedef {HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement} Control
 */

/** @type {(name: string, value?: string | number | null, attributes?: Attributes) => HTMLInputElement} */
export const input = (name, value, attributes) =>
  h("input", { name, value, autocomplete: "off", spellcheck: "false", ...attributes });

/** @type {(name: string, value?: string, attributes?: Attributes) => HTMLTextAreaElement} */
export const textArea = (name, value, attributes) =>
  h("textarea", { name, rows: 2, autocomplete: "off", ...attributes }, value);

/**
 * A chosen value that is not among the options is added to them, so that the list shows the actual setting.
 * @type {(name: string, options: [value: string, label: string][], chosen?: string | null) => HTMLSelectElement}
 */
export function select(name, options, chosen) {
  const all = !chosen || options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]];
  const choices = all.map(([value, label]) => h("option", { value, selected: value === chosen }, label));
  return h("select", { name, autocomplete: "off" }, choices);
}

/** @type {(label: string, control: Control, hint?: Content) => HTMLElement} */
export function field(label, control, hint) {
  const id = (control.id = `field-${control.name}`);
  control.setAttribute("aria-describedby", `${id}-error${hint ? ` ${id}-hint` : ""}`);
  return h(
    "div",
    { class: control.type === "checkbox" ? "field check" : "field" },
    h("label", { for: id }, label),
    control,
    h("small", { id: `${id}-error`, class: "error", "aria-live": "polite" }),
    hint && h("small", { id: `${id}-hint` }, hint),
  );
}

/** @type {(...fields: Content[]) => HTMLElement} */
export const fieldGrid = (...fields) => h("div", { class: "fields" }, fields);

/**
 * Parses a number, or gives null if blank. A comma is a decimal point, unless it could be a thousands separator.
 * What cannot be read is added to `problems`.
 * @type {(control: Pick<Control, "name" | "value" | "inputMode">, problems: string[]) => number | null}
 */
export function numberIn({ name, value, inputMode }, problems) {
  const text = value.trim();
  const number = Number(/^[1-9]\d{0,2},\d{3}$/.test(text) ? NaN : text.replace(",", "."));
  const isWhole = inputMode === "numeric";
  if (isWhole ? /^\d{0,9}$/.test(text) : Number.isFinite(number)) return text ? number : null;
  problems.push(`${name}: must be ${isWhole ? "a whole number of up to 9 digits" : "a plain number, such as 0.7"}`);
  return null;
}

/**
 * As `numberIn`, and also reads a percentage.
 * @type {(control: Control, problems: string[]) => number | null}
 */
export function shareIn({ name, value, inputMode }, problems) {
  const number = numberIn({ name, value: value.replace(/%\s*$/, ""), inputMode }, problems);
  return number !== null && value.includes("%") ? number / 100 : number;
}

/**
 * Enter sends the form, and Shift+Enter begins a line.
 * @type {(placeholder: string) => HTMLTextAreaElement}
 */
export function messageBox(placeholder) {
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) box.form?.requestSubmit();
  };
  const box = textArea("message", "", { placeholder, "aria-label": "Your message", onkeydown });
  return box;
}

/** @type {(onsubmit: () => unknown, attributes: Attributes, ...content: Content[]) => HTMLFormElement} */
export function form(onsubmit, attributes, ...content) {
  const element = h("form", { novalidate: true, ...attributes }, content);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    onsubmit();
  });
  return element;
}
