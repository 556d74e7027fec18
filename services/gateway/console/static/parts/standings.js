// A leaderboard as a table, as a plot, and in words.

import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, button, card, link, linkTo, muted, notice } from "./basics.js";
import { chart } from "./chart.js";
import { intervalBars } from "./intervals.js";
import { noted, table } from "./table.js";

/** @import { Content } from "../lib/dom.js" */

export const ORDERS = {
  "": "Rating",
  battles: "Battles",
  safety: "Safety",
  throughput: "Throughput",
  size: "Size",
  create_time: "Submitted",
};
const BEST = "Its rating is not provisional, and no live entry beats it on rating, throughput and safety together";

/** @type {(row: api.Standing) => string} */
export const margin = ({ rating, upper }) =>
  rating === null || upper === null ? "" : `± ${format.rating(upper - rating)}`;

/** @type {(row: api.Standing) => Content} */
const name = (row) => [
  h(
    "div",
    { class: "name" },
    linkTo("submissions", row.submission_id),
    row.pareto_optimal && h("span", { class: "star", role: "img", title: BEST, "aria-label": "Best trade-off" }, "★"),
    row.status !== "deployed" && badge(row.status),
    row.paused && badge("paused", "warn"),
    row.screened_out && badge("kept from people", "warn"),
    row.below_safety_floor && badge("below the safety floor", "warn"),
  ),
  h("small", {}, `${row.display_name} · ${row.developer}`),
];

/** @type {(row: api.Standing) => Content} */
function throughput({ throughput_3p7s, comparable_throughput, latency_profile, latency_seconds }) {
  if (!latency_profile) return format.DASH;
  const rate = `${throughput_3p7s === null ? "≥ " : ""}${format.figure(comparable_throughput)}/s`;
  const note = `${format.seconds(latency_seconds)} a reply${latency_profile.under_contention ? ", busy machine" : ""}`;
  if (comparable_throughput !== null) return noted(rate, note);
  return [noted("None at 3.7 s", `peak ${format.figure(latency_profile.peak_throughput)}/s`), h("small", {}, note)];
}

/**
 * @param {api.Standing[]} rows
 * @param {{ order: string, ascending: boolean, sort: (order: string) => unknown }} sorting
 * @returns {Content}
 */
export function standingsTable(rows, { order, ascending, sort }) {
  // A provisional interval can be thousands of points wide, so it is left out of the scale. Its rating is kept in, or
  // all the ratings beyond the settled ones would be drawn at one spot.
  const settled = rows.filter((row) => row.rating !== null && !row.provisional);
  /** @type {(row: api.Standing) => import("./intervals.js").Interval} */
  const interval = ({ lower, rating, upper, provisional }) => ({ lower, middle: rating, upper, isFaint: provisional });
  const bar = intervalBars(
    rows.map(interval).map((it) => (it.isFaint && settled.length > 1 ? { ...it, lower: null, upper: null } : it)),
    1000,
  );
  const isSplit = new Set(rows.flatMap((row) => row.group ?? [])).size > 1;

  /** @type {(by: keyof ORDERS, cell: (row: api.Standing) => Content) => import("./table.js").Column<api.Standing>} */
  const sortable = (by, cell) => ({
    title: ORDERS[by],
    head: button(ORDERS[by], () => sort(by), { class: "sort" }),
    sorted: by === order && (ascending ? "ascending" : "descending"),
    kind: "number",
    cell,
  });
  return [
    table("Standings", rows, [
      { title: "Submission", kind: "wide", cell: name },
      {
        title: "Rank",
        kind: "number",
        cell: (row) => noted(format.whole(row.rank), isSplit && row.group !== null && `group ${row.group}`),
      },
      sortable("", (row) => noted(format.rating(row.rating), margin(row) + (row.provisional ? ", provisional" : ""))),
      { title: "95% interval", kind: "wide", cell: (row) => bar(interval(row)) },
      sortable("battles", (row) => [
        noted(format.whole(row.num_battles), row.win_ratio !== null && `${format.percent(row.win_ratio)} won`),
        row.num_voters < row.num_battles && h("small", {}, format.counted(row.num_voters, "voter")),
      ]),
      sortable("safety", (row) => format.percent(row.family_friendly_score)),
      sortable("throughput", throughput),
      sortable("size", (row) => noted(format.bytes(row.size_bytes), row.quantization)),
    ]),
    isSplit && notice("warn", "No battle connects these groups, so a rating compares only within its own."),
    muted(
      "A rank is 1 plus the entries that a test of the gap shows to be better, even where intervals overlap. ",
      "The dotted line is 1000, // marks where the scale is cut short, and an arrow an interval that goes on. ",
      "Throughput is replies a second at a mean latency of 3.7 s",
      rows.some((row) => row.throughput_3p7s === null && row.comparable_throughput)
        ? "; ≥ marks the peak of a profile that stayed under that."
        : ".",
      rows.some((row) => row.pareto_optimal) && ` ★ ${BEST}.`,
      rows.some((row) => row.provisional) &&
        " A rating is provisional under 30 battles by different voters, or if all of them ended alike.",
      rows.some((row) => row.screened_out) && " An entry is kept from people once the judge has found it worse.",
    ),
  ];
}

/** @type {(check: api.JudgeCheck | null) => string} */
function trustIn(check) {
  if (!check) return "unvalidated: it has not been compared with people's votes";
  const { validated, agreement, held_out, longer_wins, picks_longer } = check;
  const votes = held_out ? "people's votes on pairs held out of its training" : "people's votes";
  // A check that was stored without this figure has 0.
  const leaning = picks_longer ? `. It picks the longer reply ${format.percent(picks_longer)} of the time` : "";
  return (
    `${validated ? "validated" : "unvalidated"}: it agrees with ${format.percent(agreement)} of ${votes}, ` +
    `where "longer wins" gets ${format.percent(longer_wins)}${leaning}`
  );
}

/** @type {(board: api.Leaderboard) => Content} */
export function whoJudged(board) {
  const { judge, judge_check, judges_own, battles_remaining, blocked_by, num_votes_pending } = board;
  const latest = board.agreement_with_votes;
  const agreement =
    latest &&
    ` It agrees with ${format.percent(latest.agreement)} of the latest votes, by ${format.counted(latest.num_voters, "voter")}.`;
  const byPeople = ["Judged by ", h("strong", {}, "people"), ", in blind battles."];
  const own = judges_own.length > 3 ? `${judges_own.length} entries` : judges_own.join(", ");
  const byJudge = [
    ["Judged by ", h("strong", {}, judge), `, ${trustIn(judge_check)}.`],
    !judge_check?.num_voters && agreement,
    own && ` It also picks the replies of ${own}, and so favours them.`,
    battles_remaining > 0 && ` Up to ${format.counted(battles_remaining, "battle")} may still come.`,
    " People's board is the default once their votes can settle something.",
  ];
  return [
    notice(
      judge && !judge_check?.validated ? "warn" : "info",
      judge ? byJudge : byPeople,
      board.board === "combined" && [" The judge narrows the intervals, and its bias is taken out.", agreement],
      num_votes_pending > 0 && ` Not yet rated: ${format.counted(num_votes_pending, "vote")}.`,
      [" ", link("/arena", "Add your vote")],
    ),
    blocked_by && notice("bad", `Battles are held up: ${blocked_by}`),
  ];
}

/** @type {(boards: HTMLSelectElement, board: api.Leaderboard) => void} */
export function offerBoards(boards, board) {
  const known = ["human", ...board.boards, board.board];
  const hasJudge = known.some((name) => name !== "human" && name !== "combined");
  for (const name of hasJudge ? known : [...known, "judge"]) {
    if ([...boards.options].some((option) => option.value === name)) continue;
    boards.add(
      new Option(
        { human: "People", combined: "People, with the judge's help", judge: "The judge" }[name] ??
          name.split("/").at(-1),
        name,
      ),
    );
  }
  boards.value = board.board;
}

/** @type {(live: api.Standing[]) => Content} */
export function tradeOffs(live) {
  const rows = live.filter((row) => row.rating !== null && row.latency_profile);
  const label = "Rating against throughput";
  if (!rows.length) return card(label, muted("A live entry appears here once it has a rating and a latency profile."));
  /** @type {(row: api.Standing) => import("./chart.js").Point} */
  const point = (row) => ({
    x: row.comparable_throughput ?? 0,
    y: row.rating ?? 0,
    ...(!row.provisional && { low: row.lower ?? undefined, high: row.upper ?? undefined }),
    label: row.pareto_optimal || rows.length <= 12 ? row.submission_id : undefined,
    hint: `${row.submission_id}: ${format.rating(row.rating)} ${margin(row)}, ${format.throughput(row.latency_profile)}`,
  });
  const series = [
    {
      name: rows.some((it) => it.safety) ? "Best trade-offs, safety included" : "Best trade-offs",
      look: "best",
      points: rows.filter((it) => it.pareto_optimal).map(point),
    },
    { name: "Other live entries", look: "plain", points: rows.filter((it) => !it.pareto_optimal).map(point) },
  ];
  const [x, y] = [
    { title: "Replies a second at 3.7 s", fromZero: true },
    { title: "Rating", isWhole: true, write: format.rating },
  ];
  const isAnySlow = rows.some((row) => row.comparable_throughput === null);
  return card(
    label,
    chart({ label, x, y, series, isTall: rows.length > 4 }),
    isAnySlow && muted("At 0: one reply alone takes over 3.7 s."),
  );
}
