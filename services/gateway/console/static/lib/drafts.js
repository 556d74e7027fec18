// Keeps what was typed into a page's fields, so that it outlasts a reload or a visit to another page.

import { hasChanged } from "./session.js";

/** @import { Control } from "../parts/form.js" */

/** @type {(control: Control) => control is HTMLInputElement} */
const isCheckbox = (control) => control.type === "checkbox";

/** @type {(control: Control) => string | boolean} */
const valueOf = (control) => (isCheckbox(control) ? control.checked : control.value);

/** @type {(control: Control, value: string | boolean) => void} */
function assign(control, value) {
  if (isCheckbox(control)) control.checked = !!value;
  else control.value = String(value);
}

/**
 * Restores the fields that `parent` has now, and saves them from here on. Signing out deletes every draft.
 * @param {Element} parent
 * @param {api.PlatformInfo} platform Each caller has drafts of their own, since a key may lapse with no sign-out
 * @returns {{ wasRestored: boolean, forget: () => void, rebase: () => void }} `forget` deletes the draft for as long as
 *   the page stays open, and `rebase` takes the fields as they are now for untouched
 */
export function keepDraft(parent, platform) {
  const item = JSON.stringify(["draft", platform.caller?.name, location.pathname, location.search]);
  const controls = /** @type {Control[]} */ ([...parent.querySelectorAll("[name]")]);
  const read = () => JSON.stringify(Object.fromEntries(controls.map((it) => [it.name, valueOf(it)])));
  let [untouched, isForgotten] = [read(), false];

  const stored = JSON.parse(localStorage.getItem(item) ?? "{}");
  const known = controls.filter((it) => it.name in stored);
  for (const control of known.filter((it) => valueOf(it) !== stored[it.name])) {
    assign(control, stored[control.name]);
    control.dispatchEvent(new Event("input", { bubbles: true }));
  }
  // One field's listener may have changed another field.
  for (const control of known) assign(control, stored[control.name]);

  const save = () => {
    if (hasChanged()) return;
    if (isForgotten || read() === untouched) localStorage.removeItem(item);
    else localStorage.setItem(item, read());
  };
  parent.addEventListener("input", save);
  // A script that empties a field fires no input event.
  addEventListener("pagehide", () => read() !== JSON.stringify(stored) && save());
  return {
    wasRestored: read() !== untouched,
    forget: () => ((isForgotten = true), save()),
    rebase: () => ((untouched = read()), save()),
  };
}
