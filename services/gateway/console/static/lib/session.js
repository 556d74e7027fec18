// The key that this browser is signed in with, which all of its tabs share.

const KEY_ITEM = "gauntlet-key";

/** The key that this page was loaded with. The page reloads if it changes. */
export const key = localStorage.getItem(KEY_ITEM);

/** @type {(secret: string) => void} */
export function signIn(secret) {
  localStorage.setItem(KEY_ITEM, secret);
  reopen();
}

/**
 * Also deletes drafts and the stress reports that were opened from files, so that the next user cannot see them.
 * @returns {void}
 */
export function signOut() {
  localStorage.clear();
  reopen();
}

/**
 * Deletes a key that the platform has refused, unless another tab has stored a new one since.
 * @returns {void}
 */
export function forgetKey() {
  if (!hasChanged()) localStorage.removeItem(KEY_ITEM);
}

/**
 * Reloads the page when someone signs in or out in another tab. A page in the back/forward cache gets no storage
 * events, so it also checks when it is restored.
 * @returns {void}
 */
export function followSession() {
  const check = () => hasChanged() && reopen();
  addEventListener("storage", check);
  addEventListener("pageshow", (event) => event.persisted && check());
}

export const hasChanged = () => localStorage.getItem(KEY_ITEM) !== key;

/**
 * Reloads the page. It is emptied first, so that its old content is hidden even if the server is slow.
 * @returns {void}
 */
export function reopen() {
  document.body.replaceChildren();
  location.reload();
}
