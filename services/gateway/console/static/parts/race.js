// What the engine track's pages share.

import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, card, facts, fold, linkTo, verbatim } from "./basics.js";
import { intervalBars, table } from "./table.js";

/** @import { Content } from "../lib/dom.js" */

/** @type {(result: api.RaceResult) => boolean} */
const gains = ({ lower, disqualified }) => (lower ?? 0) > 0 && !disqualified;

/** @type {(result: api.RaceResult) => [headline: string, note: string]} */
export function timeSaved(result) {
  if (result.disqualified) return ["Disqualified", result.disqualified];
  const range = `${format.change(result.lower)} to ${format.change(result.upper)}`;
  return gains(result)
    ? [format.change(result.score), range]
    : ["No gain", `${format.change(result.score)}, from ${range}`];
}

/** @type {(results: api.RaceResult[], leader: string, entries: api.Entry[]) => Content} */
export function resultsTable(results, leader, entries) {
  const bar = intervalBars(
    results.flatMap((it) => (it.disqualified ? [] : [it.lower, it.upper])),
    0,
  );
  const byId = new Map(entries.map((entry) => [entry.id, entry]));
  /** @type {(result: api.RaceResult) => Content} */
  const name = ({ entry_id }) => [
    h("div", { class: "name" }, linkTo("entries", entry_id), entry_id === leader && badge("leads", "good")),
    h("small", {}, [byId.get(entry_id)?.title, byId.get(entry_id)?.submitter].filter(Boolean).join(" · ")),
  ];
  return table("Results", results, [
    { title: "Entry", kind: "wide", cell: name },
    { title: "Time saved", kind: "prose", cell: (it) => [timeSaved(it)[0], h("small", {}, timeSaved(it)[1])] },
    {
      title: "95% interval",
      kind: "wide",
      cell: (it) => !it.disqualified && bar(it.lower, it.score, it.upper, !gains(it)),
    },
    { title: "p99 first token", kind: "number", cell: (it) => format.milliseconds(it.p99_first_token_ms) },
    { title: "p99 gap", kind: "number", cell: (it) => format.milliseconds(it.p99_gap_ms) },
  ]);
}

/** @type {(title: string, build: api.Build | null) => Content} */
export function buildCard(title, build) {
  if (!build) return null;
  const log = fold("build-log", "The log", verbatim("The build's log", build.log || "It printed nothing."));
  log.open = !!build.failure;
  return card(
    title,
    facts([
      ["Image", build.image && h("code", {}, build.image.digest)],
      ["Failure", build.failure],
    ]),
    log,
  );
}
