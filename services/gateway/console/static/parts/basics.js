// The basic elements that every page is built from.

import { ApiError } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { words } from "../lib/format.js";

/** @import { Attributes, Content } from "../lib/dom.js" */

const TONES = {
  good: ["deployed", "succeeded", "open", "scored", "better", "met", "supported", "serving", "offered"],
  busy: ["pending", "running", "preparing", "queued", "seated", "committed"],
  warn: ["inactive", "retrying", "missed", "saturated"],
  bad: ["failed", "rejected", "disqualified", "infrastructure_failure", "worse", "unsupported"],
};

/** @type {(path: string, content: Content, attributes?: Attributes) => HTMLElement} */
export const link = (path, content, attributes) => h("a", { href: `/console${path}`, ...attributes }, content);

/** @type {(kind: "submissions" | "names" | "trainings" | "campaigns" | "entries" | "rounds", id: string) => string} */
export const pathOf = (kind, id) => `/${kind}/${encodeURIComponent(id)}`;

/** @type {(kind: Parameters<typeof pathOf>[0], id: string) => HTMLElement} */
export const linkTo = (kind, id) => link(pathOf(kind, id), id);

/**
 * Empty filters are left out.
 * @type {(filters: Record<string, string>) => string}
 */
export const battlesPath = (filters) =>
  `/battles?${new URLSearchParams(Object.entries(filters).filter(([, value]) => value))}`;

/** @type {(label: Content, onclick: (event: Event) => unknown, attributes?: Attributes) => HTMLButtonElement} */
export const button = (label, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, label);

/** @type {(state: string) => string} */
export const toneOf = (state) => Object.entries(TONES).find(([, states]) => states.includes(state))?.[0] ?? "";

/** @type {(state: string, tone?: string) => HTMLElement} */
export const badge = (state, tone = toneOf(state)) => h("span", { class: `badge ${tone}` }, words(state));

/** @type {(tone: "info" | "warn" | "bad", ...content: Content[]) => HTMLElement} */
export const notice = (tone, ...content) => h("p", { class: `notice ${tone}` }, content);

/** @type {(text: string) => HTMLElement} */
export const warning = (text) => notice("warn", h("strong", {}, "Take care: "), text);

/** @type {(error: unknown) => string} */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @type {(...content: Content[]) => HTMLElement} */
export const muted = (...content) => h("p", { class: "muted" }, content);

/**
 * Preformatted text, made focusable so that the keyboard can scroll it.
 * @type {(label: string, text: string) => HTMLElement}
 */
export const verbatim = (label, text) => h("pre", { tabindex: 0, role: "group", "aria-label": label }, text);

/**
 * A page's heading. It also sets the browser tab's title.
 * @type {(title: string, parts?: { above?: Content, beside?: Content, below?: Content, actions?: Content }) => Node}
 */
export function heading(title, { above, beside, below, actions } = {}) {
  document.title = `${title} · Gauntlet`;
  const name = h("div", { class: "name" }, h("h1", {}, title), beside);
  return h(
    "header",
    { class: "heading" },
    h("div", {}, above && muted(above), name, below && muted(below)),
    actions && h("div", { class: "actions" }, actions),
  );
}

/** @type {(title: string, ...content: Content[]) => HTMLElement} */
export const card = (title, ...content) => h("section", { class: "card" }, h("h2", {}, title), content);

/** @type {(...content: Content[]) => HTMLElement} */
export const columns = (...content) => h("div", { class: "columns" }, content);

/** @type {(...content: Content[]) => HTMLElement} */
export const stack = (...content) => h("div", { class: "stack" }, content);

/** @type {(id: string, summary: Content, ...content: Content[]) => HTMLDetailsElement} */
export const fold = (id, summary, ...content) =>
  h("details", { id }, h("summary", { id: `${id}-summary` }, summary), content);

/**
 * Rows with no value are left out.
 * @type {(rows: [name: string, value: Content][]) => HTMLElement}
 */
export function facts(rows) {
  const given = rows.filter(([, value]) => value || value === 0);
  const row = (/** @type {[string, Content]} */ [name, value]) => [h("dt", {}, name), h("dd", {}, value)];
  return h("dl", { class: "facts" }, given.map(row));
}

/** @type {(figures: [name: string, value: Content, note?: Content][]) => HTMLElement} */
export function tiles(figures) {
  const tile = (/** @type {[string, Content, Content?]} */ [name, value, note]) =>
    h("div", {}, h("dt", {}, name), h("dd", {}, value, note && h("small", {}, note)));
  return h("dl", { class: "tiles" }, figures.map(tile));
}

/** @type {(platform: api.PlatformInfo, id: string) => Content} */
export const traceLink = ({ trace_url }, id) =>
  id && (trace_url ? h("a", { href: trace_url.replaceAll("{trace_id}", id) }, h("code", {}, id)) : h("code", {}, id));

export const loading = () => h("div", { class: "loading", role: "status", "aria-label": "Loading" });

/** @type {(title: string, advice: Content, action?: Content) => HTMLElement} */
export const emptyState = (title, advice, action) =>
  h("div", { class: "state" }, h("strong", {}, title), muted(advice), action);

/** @type {(error: unknown) => Content} */
export function errorState(error) {
  const isMissing = error instanceof ApiError && error.status === 404;
  const action = isMissing ? link("", "Go to the leaderboard") : button("Try again", () => location.reload());
  const state = emptyState(isMissing ? "Nothing is here" : "This page could not be loaded", messageOf(error), action);
  state.role = "alert";
  return [heading(isMissing ? "Not found" : "Something went wrong"), state];
}

/**
 * A part of a page that loads later. If it fails, the rest of the page is unaffected.
 * @type {(content: Promise<Content>) => HTMLElement}
 */
export function later(content) {
  const region = stack(loading());
  content.catch((error) => notice("bad", messageOf(error))).then((it) => fill(region, it));
  return region;
}
