import { call } from "../lib/api.js";
import * as format from "../lib/format.js";
import { badge, card, columns, emptyState, facts, heading, linkTo, traceLink } from "../parts/basics.js";
import { live } from "../parts/live.js";
import { resultsTable, runsIn, statusOf } from "../parts/race.js";
import { isUnfinished, timeline } from "../parts/timeline.js";

/** @type {import("../main.js").Page} */
export default async function roundPage({ id, platform }) {
  /** @type {(round: api.Round) => import("../lib/dom.js").Content} */
  const draw = (round) => {
    const { campaign, race, timeline: stages, entry_ids, leader_id, seed, trace_id } = round;
    const noResults = isUnfinished(stages)
      ? emptyState("The race is on", "Each entry takes turns with the baseline until its gain is settled.")
      : emptyState("No race counted", "The stages say why. No entry was charged.");
    // A lost round's last stage only puts its entries back in the queue.
    const isLost = statusOf(round) === "failed";
    const details = facts([
      ["New entries", entry_ids.map((entry) => [linkTo("entries", entry), " "])],
      ["Leader before it", leader_id && linkTo("entries", leader_id)],
      ["Seed", seed],
      ["Machine", race?.machine],
      ["Baseline against itself", race?.baseline?.score != null && format.change(race.baseline.score)],
      ["Other work", race && `At most ${format.percent(race.other_processor_share)} of the processors`],
      ["Trace", traceLink(platform, trace_id)],
    ]);
    return [
      heading(id, { above: ["Campaign ", linkTo("campaigns", campaign)], beside: badge(statusOf(round)) }),
      race ? card("Results", resultsTable(runsIn([round]))) : noResults,
      columns(
        card(
          "Stages",
          timeline(stages.map((it) => (isLost && it.name === "scored" ? { ...it, state: "cancelled" } : it))),
        ),
        card("Details", details),
      ),
    ];
  };
  const read = () => call("CampaignService/GetRound", { id });
  return (await live(read, draw, (round) => isUnfinished(round.timeline))).element;
}
