// What the engine track's pages share.

import { allPages } from "../lib/api.js";
import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, card, facts, fold, linkTo, muted, verbatim } from "./basics.js";
import { intervalBars } from "./intervals.js";
import { noted, table } from "./table.js";
import { isUnfinished } from "./timeline.js";

/** @import { Content } from "../lib/dom.js" */

/** An engine that generates less than this share of the baseline's tokens is credited with no gain. */
const LEAST_TOKEN_SHARE = 0.9;
/** A gain from fewer turns may have missed a rare stall. */
const TURNS_FOR_A_GAIN = 300;

/**
 * @typedef {{ result: api.RaceResult, round: api.Round }} Run One entry's part in one round
 */

/** @type {(result: api.RaceResult) => boolean} */
const gains = ({ lower, disqualified }) => (lower ?? 0) > 0 && !disqualified;

/** @type {(result: api.RaceResult) => [headline: string, note: string]} */
export function timeSaved(result) {
  if (result.disqualified) return ["Disqualified", result.disqualified];
  const range = `${format.change(result.lower)} to ${format.change(result.upper)}`;
  const caution = result.turns && result.turns < TURNS_FOR_A_GAIN ? `, in only ${result.turns} turns` : "";
  if (gains(result)) return [format.change(result.score), range + caution];
  const isShort = (result.token_share ?? 1) < LEAST_TOKEN_SHARE;
  return [
    !isShort && (result.upper ?? 0) < 0 ? "Slower" : "No gain",
    isShort
      ? `It writes ${format.percent(result.token_share)} of the tokens`
      : `${format.change(result.score)}, from ${range}`,
  ];
}

/** @type {(challenge: api.Challenge) => string} */
const againstLeader = ({ leader_id, lower, upper }) =>
  `${format.change(lower)} to ${format.change(upper)} against ${leader_id}`;

/** @type {(rounds: api.Round[]) => Run[]} */
export const runsIn = (rounds) =>
  rounds.flatMap((round) => round.race?.results.map((result) => ({ result, round })) ?? []);

/** @type {(campaign: string) => Promise<api.Round[]>} */
export const roundsOf = async (campaign) =>
  (await allPages("CampaignService/ListRounds", { campaign })).flatMap((page) => page.rounds);

/** @type {(run: Run) => boolean} */
export const defends = ({ result, round }) => round.leader_id === result.entry_id;

/** @type {(round: api.Round) => string} */
export const statusOf = (round) => (isUnfinished(round.timeline) ? "running" : round.race ? "scored" : "failed");

/** @type {(runs: Run[], leader?: string, entries?: api.Entry[]) => Content} */
export function resultsTable(runs, leader = "", entries = []) {
  /** @type {(result: api.RaceResult) => import("./intervals.js").Interval} */
  const interval = (result) => ({ ...result, middle: result.score, isFaint: !gains(result) });
  const bar = intervalBars(
    runs.flatMap(({ result }) => (result.disqualified ? [] : interval(result))),
    0,
  );
  const byId = new Map(entries.map((entry) => [entry.id, entry]));
  /** @type {(run: Run) => Content} */
  const name = ({ result: { entry_id } }) => [
    h("div", { class: "name" }, linkTo("entries", entry_id), entry_id === leader && badge("leads", "good")),
    h("small", {}, [byId.get(entry_id)?.title, byId.get(entry_id)?.submitter].filter(Boolean).join(" · ")),
  ];
  /** @type {(run: Run) => Content} */
  const round = (run) => [
    linkTo("rounds", run.round.id),
    defends(run) && h("small", {}, "raced again, as leader"),
    run.result.challenge && h("small", {}, againstLeader(run.result.challenge)),
  ];
  return [
    table("Results", runs, [
      { title: "Entry", kind: "wide", cell: name },
      { title: "Round", cell: round },
      { title: "Time saved", kind: "prose", cell: ({ result }) => noted(...timeSaved(result)) },
      {
        title: "95% interval",
        kind: "wide",
        cell: ({ result: it }) => !it.disqualified && bar(interval(it)),
      },
      { title: "p99 first token", kind: "number", cell: (it) => format.milliseconds(it.result.p99_first_token_ms) },
      { title: "p99 gap", kind: "number", cell: (it) => format.milliseconds(it.result.p99_gap_ms) },
    ]),
    runs.some(defends) &&
      muted("The leader races again in every round, on that round's prompts. The standings have its latest score."),
  ];
}

/** @type {(title: string, build: api.Build | null) => Content} */
export function buildCard(title, build) {
  if (!build) return null;
  const log = fold("build-log", "The log", verbatim("The build's log", build.log || "It printed nothing."));
  log.open = !!build.failure;
  return card(
    title,
    facts([
      ["Image", build.image && [h("code", {}, build.image.digest), build.image.collected && " (collected)"]],
      ["Failure", build.failure],
    ]),
    log,
  );
}
