// A form that begins with stored settings must say so when a draft has replaced them.

import { keepDraft } from "../lib/drafts.js";
import { button, notice } from "./basics.js";

/** @type {(parent: Element, platform: api.PlatformInfo) => ReturnType<typeof keepDraft> & { notice: Node | false }} */
export function announcedDraft(parent, platform) {
  const draft = keepDraft(parent, platform);
  const discard = () => {
    draft.forget();
    location.reload();
  };
  const said = ["This has what you typed here before. ", button("Discard it", discard)];
  return { ...draft, notice: draft.wasRestored && notice("info", said) };
}
