// Fields, and the platform's errors in their place. A field has the name that it has in the API.

import { ApiError } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { messageOf, notice } from "./basics.js";

/**
 * @import { Attributes, Content } from "../lib/dom.js"
 * @typedef {HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement} Control
 */

/** @type {(name: string, value?: string | number | null, attributes?: Attributes) => HTMLInputElement} */
export const input = (name, value, attributes) =>
  h("input", { name, value, autocomplete: "off", spellcheck: "false", ...attributes });

/** @type {(name: string, value?: string, attributes?: Attributes) => HTMLTextAreaElement} */
export const textArea = (name, value, attributes) => h("textarea", { name, rows: 2, ...attributes }, value);

/** @type {(name: string, options: [value: string, label: string][], chosen?: string | null) => HTMLSelectElement} */
export function select(name, options, chosen) {
  const choices = options.map(([value, label]) => h("option", { value, selected: value === chosen }, label));
  return h("select", { name }, choices);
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
 * Blank is absent. A decimal comma is read as a point, unless it could be a thousands separator.
 * @type {(control: Control) => number | null}
 */
export function numberIn({ name, value, inputMode }) {
  const text = value.trim();
  const number = Number(/^[1-9]\d{0,2},\d{3}$/.test(text) ? NaN : text.replace(",", "."));
  const refusal = (/** @type {string} */ kind) => new ApiError(400, `${name}: must be ${kind}`, name);
  if (inputMode === "numeric" && !/^\d{0,9}$/.test(text)) throw refusal("a whole number of up to 9 digits");
  if (!Number.isFinite(number)) throw refusal("a plain number, such as 0.7");
  return text ? number : null;
}

/**
 * Enter sends the form, and Shift+Enter begins a line.
 * @type {(placeholder: string) => HTMLTextAreaElement}
 */
export function messageBox(placeholder) {
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    box.form?.requestSubmit();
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

/** Shows an error under the field that it names, and any other in `element`. */
export class Errors {
  element = h("div", { role: "alert" });
  /** @type {Element | null} */
  #marked = null;
  #isBusy = false;

  /** @returns {void} */
  clear() {
    fill(this.element);
    this.#marked?.removeAttribute("aria-invalid");
    document.getElementById(`${this.#marked?.id}-error`)?.replaceChildren();
  }

  /**
   * @param {unknown} error
   * @returns {HTMLElement | null} The field at fault
   */
  show(error) {
    this.clear();
    const name = error instanceof ApiError ? error.field?.split(".").at(-1) : null;
    const control = document.getElementById(`field-${name}`);
    if (!control) {
      fill(this.element, notice("bad", messageOf(error)));
      return null;
    }
    (this.#marked = control).setAttribute("aria-invalid", "true");
    control.closest("details")?.toggleAttribute("open", true);
    const cause = messageOf(error).replace(/^\S+ (.)/, (_, first) => first.toUpperCase());
    document.getElementById(`${control.id}-error`)?.replaceChildren(cause);
    return control;
  }

  /**
   * Does what a person asked for, unless their last wish is still under way.
   * @param {() => Promise<unknown>} work
   * @returns {Promise<void>}
   */
  async attempt(work) {
    if (this.#isBusy) return;
    this.clear();
    document.body.classList.toggle("working", (this.#isBusy = true));
    try {
      await work();
    } catch (error) {
      const control = this.show(error);
      if (control) control.focus();
      else this.element.scrollIntoView({ block: "nearest" });
    }
    document.body.classList.toggle("working", (this.#isBusy = false));
  }
}
