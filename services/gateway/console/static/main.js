// Shows the page for the current URL. Every link is a full page load.

import { ApiError, call, may } from "./lib/api.js";
import { byId, fill, h } from "./lib/dom.js";
import { ignoreRepeatedPresses } from "./lib/presses.js";
import { followSession, signOut } from "./lib/session.js";
import { button, emptyState, errorState, heading, link } from "./parts/basics.js";

/**
 * @typedef {{ id: string, query: URLSearchParams, platform: api.PlatformInfo }} Visit
 * @typedef {(visit: Visit) => Promise<import("./lib/dom.js").Content>} Page
 */

/** @type {[address: RegExp, tab: string, role: api.Role, load: () => Promise<{ default: Page }>][]} */
const PAGES = [
  [/^$/, "", "reader", () => import("./pages/leaderboard.js")],
  [/^\/submissions\/([^/]+)$/, "", "reader", () => import("./pages/submission.js")],
  [/^\/submissions\/([^/]+)\/try$/, "", "developer", () => import("./pages/try-out.js")],
  [/^\/submit$/, "/submit", "developer", () => import("./pages/submit.js")],
  [/^\/names$/, "/names", "reader", () => import("./pages/names.js")],
  [/^\/names\/([^/]+)$/, "/names", "reader", () => import("./pages/name.js")],
  [/^\/voters$/, "/voters", "admin", () => import("./pages/voters.js")],
  [/^\/trainings$/, "/trainings", "reader", () => import("./pages/trainings.js")],
  [/^\/trainings\/([^/]+)$/, "/trainings", "reader", () => import("./pages/training.js")],
  [/^\/battles$/, "/battles", "reader", () => import("./pages/battles.js")],
  [/^\/arena$/, "/arena", "voter", () => import("./pages/arena.js")],
  [/^\/stress$/, "/stress", "reader", () => import("./pages/stress.js")],
  [/^\/campaigns$/, "/campaigns", "reader", () => import("./pages/campaigns.js")],
  [/^\/campaigns\/([^/]+)$/, "/campaigns", "reader", () => import("./pages/campaign.js")],
  [/^\/entries\/([^/]+)$/, "/campaigns", "reader", () => import("./pages/entry.js")],
  [/^\/rounds\/([^/]+)$/, "/campaigns", "reader", () => import("./pages/round.js")],
];

const [main, caller] = [byId("main"), byId("caller")];

/** @returns {Promise<import("./lib/dom.js").Content>} */
async function page() {
  const path = location.pathname.replace(/^\/console|\/$/g, "");
  const found = PAGES.find(([address]) => address.test(path));
  if (!found) return errorState(new ApiError(404, "The console has no page at this address."));
  const [address, tab, role, load] = found;
  document.querySelector(`nav a[href="/console${tab}"]`)?.setAttribute("aria-current", "page");

  const [platform, module] = await Promise.all([call("AccessService/GetPlatformInfo", {}), load()]);
  const { name, role: held } = platform.caller ?? {};
  if (platform.uses_keys) {
    fill(caller, h("span", {}, `${name} · ${held}`), button("Sign out", signOut, { class: "quiet" }));
  }
  if (!may(platform, role)) {
    const why = `This page takes the role ${role}, and your key's is ${held}. An admin can give you another key.`;
    return [heading("Not for this key"), emptyState("Your role is too low", why, link("", "Go to the leaderboard"))];
  }
  const id = decodeURIComponent(address.exec(path)?.[1] ?? "");
  return module.default({ id, query: new URLSearchParams(location.search), platform });
}

followSession();
ignoreRepeatedPresses();
try {
  fill(main, await page());
} catch (error) {
  const needsKey = error instanceof ApiError && error.status === 401;
  fill(main, needsKey ? (await import("./pages/sign-in.js")).default(error) : errorState(error));
}
