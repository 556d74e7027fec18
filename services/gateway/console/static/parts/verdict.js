// Which live entry to ship, why, and the comparisons behind that.

import { ApiError, call } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, battlesPath, card, fold, link, linkTo, loading, messageOf, muted, notice, stack } from "./basics.js";
import { field, select } from "./form.js";
import { live } from "./live.js";
import { intervalBars } from "./intervals.js";
import { noted, table } from "./table.js";

/**
 * @import { Content } from "../lib/dom.js"
 * @typedef {{ ids: string[], verdict?: api.RankingVerdict, failure?: string }} Reading With neither, there is no verdict
 */

const OPEN_ROWS = 10;
const OFFERED_BASELINES = 200;

/**
 * Loads the verdict. It never throws, so that the user can still change a baseline that was refused.
 * @type {(query: URLSearchParams) => Promise<Reading>}
 */
async function read(query) {
  /** @type {string[]} */
  let ids = [];
  try {
    const request = { board: query.get("board") ?? "", filter: { live: true }, page_size: OFFERED_BASELINES };
    const { board, standings } = await call("RankingService/GetLeaderboard", request);
    ids = standings.map((row) => row.submission_id);
    if (!ids.length) return { ids };
    const byPeople = board === "human" || board === "combined";
    const verdict = await call("RankingService/GetVerdict", {
      board: byPeople ? "human" : "judge",
      baseline: query.get("baseline") ?? "",
    });
    // "judge" means the current judge, so hide the verdict if the page shows an earlier judge's board.
    return byPeople || verdict.board === board ? { ids, verdict } : { ids };
  } catch (error) {
    // In JSON, a failed precondition differs from a wrong argument only in that it names no field.
    const isNothingLive = error instanceof ApiError && error.status === 400 && !error.field;
    return isNothingLive && !query.get("baseline") ? { ids } : { ids, failure: messageOf(error) };
  }
}

/**
 * The card follows the `board` and `baseline` of `query`, and is hidden while there is no verdict.
 * @param {URLSearchParams} query
 * @param {(baseline: string) => unknown} choose
 * @returns {{ element: HTMLElement, refresh: () => Promise<void> }}
 */
export function verdictCard(query, choose) {
  // The select is outside the redrawn part, since a redraw would close it while it is in use.
  const baseline = select("baseline", [["", "None"]]);
  baseline.addEventListener("change", () => choose(baseline.value));
  const content = stack(loading());
  const hint = "The entry that serves today. It stays unless another is better, or equal and cheaper.";
  const element = card("Verdict", content, h("div", { class: "narrow" }, field("Baseline", baseline, hint)));

  /** @type {(reading: Reading) => Content} */
  const draw = ({ ids, verdict, failure }) => {
    element.hidden = !verdict && !failure;
    offerBaselines(baseline, ids, query.get("baseline") ?? "");
    return verdict ? explained(verdict) : failure && notice("bad", `The verdict could not be loaded: ${failure}`);
  };
  const view = live(() => read(query), draw);
  view.then((it) => fill(content, it.element));
  return { element, refresh: () => view.then((it) => it.refresh()) };
}

/** @type {(baseline: HTMLSelectElement, live: string[], chosen: string) => void} */
function offerBaselines(baseline, live, chosen) {
  const ids = [...new Set(["", chosen, ...live])].sort();
  if (ids.join() !== [...baseline.options].map((option) => option.value).join()) {
    baseline.replaceChildren(...ids.map((id) => new Option(id || "None", id)));
  }
  baseline.value = chosen;
}

/** @type {(verdict: api.RankingVerdict) => Content} */
function explained(verdict) {
  const { recommended, baseline, reason, board, margin, notes, battles_remaining, blocked_by } = verdict;
  const weight = (/** @type {api.PairedComparison} */ { submission_id, against }) =>
    [recommended, baseline].filter((id) => id === submission_id || id === against).length;
  const rows = verdict.comparisons.toSorted((a, b) => weight(b) - weight(a));
  const [first, rest] = [rows.slice(0, OPEN_ROWS), rows.slice(OPEN_ROWS)];
  const remarks = notes.map((note) => h("li", {}, note));
  return [
    h(
      "div",
      { class: "verdict" },
      h("strong", {}, recommended ? ["Recommended: ", linkTo("submissions", recommended)] : "No recommendation"),
      h("p", {}, reason),
    ),
    first.length > 0 && [
      comparisonsTable("Comparisons", first, board),
      muted(
        `Judged by ${board === "human" ? "people" : board}. The dotted line is 50%, `,
        `and an interval within ${format.figure(margin * 100)} points of it counts as equal.`,
      ),
    ],
    rest.length > 0 &&
      fold(
        "comparisons",
        format.counted(rest.length, "more comparison"),
        comparisonsTable("More comparisons", rest, board),
      ),
    notes.length > 0 && fold("notes", format.counted(notes.length, "note"), h("ul", { class: "notes" }, remarks)),
    battles_remaining > 0 && muted(`Up to ${format.counted(battles_remaining, "battle")} may still come.`),
    blocked_by && notice("bad", `Battles are held up: ${blocked_by}`),
  ];
}

/** @type {(label: string, rows: api.PairedComparison[], board: string) => Content} */
function comparisonsTable(label, rows, board) {
  const bar = intervalBars([{ lower: 0, middle: 0.5, upper: 1 }], 0.5);
  /** @type {(row: api.PairedComparison) => Content} */
  const winRate = ({ conversations, win_rate, lower, upper }) =>
    conversations
      ? noted(format.percent(win_rate), `${format.percent(lower)} to ${format.percent(upper)}`)
      : format.DASH;
  /** @type {(row: api.PairedComparison) => Content} */
  const judged = ({ conversations, num_voters, conversations_to_settle: more }) =>
    noted(format.whole(num_voters || conversations), more !== null && `about ${format.whole(more)} more to settle`);
  /** @type {(row: api.PairedComparison) => Content} */
  const battles = ({ conversations, submission_id, against }) =>
    conversations > 0 && link(battlesPath({ board, submission: submission_id, opponent: against }), "Read them");
  return table(label, rows, [
    { title: "Entry", cell: (it) => linkTo("submissions", it.submission_id) },
    { title: "Against", cell: (it) => linkTo("submissions", it.against) },
    { title: "Outcome", cell: (it) => badge(it.outcome) },
    { title: "Win rate", kind: "number", cell: winRate },
    {
      title: "95% interval",
      kind: "wide",
      cell: (it) => it.conversations > 0 && bar({ ...it, middle: it.win_rate, isFaint: it.outcome === "undecided" }),
    },
    { title: board === "human" ? "Voters" : "Conversations", kind: "number", cell: judged },
    { title: "Battles", cell: battles },
  ]);
}
