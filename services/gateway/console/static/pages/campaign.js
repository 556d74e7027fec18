import { allPages, call, may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import {
  badge,
  button,
  card,
  columns,
  emptyState,
  facts,
  heading,
  link,
  linkTo,
  muted,
  notice,
  stack,
} from "../parts/basics.js";
import { Errors } from "../parts/form.js";
import { live } from "../parts/live.js";
import { buildCard, resultsTable } from "../parts/race.js";
import { table } from "../parts/table.js";
import { isUnfinished, timeline } from "../parts/timeline.js";

/** @import { Content } from "../lib/dom.js" */

/** @type {import("../main.js").Page} */
export default async function campaignPage({ id, platform }) {
  const errors = new Errors();
  const read = async () => {
    const campaign = await call("CampaignService/GetCampaign", { id });
    const [standings, entries, rounds] = await Promise.all([
      call("StandingsService/GetCampaignStandings", { campaign: id }),
      allPages("CampaignService/ListEntries", { campaign: id }),
      allPages("CampaignService/ListRounds", { campaign: id }),
    ]);
    return {
      campaign,
      ...standings,
      entries: entries.flatMap((it) => it.entries),
      rounds: rounds.flatMap((it) => it.rounds),
    };
  };
  const startRound = () => call("CampaignService/StartRound", { campaign: id }).then(view.refresh);

  /** @type {(data: Awaited<ReturnType<typeof read>>) => Content} */
  const draw = ({ campaign, leader_id, standings, entries, rounds }) => {
    const mayRace = may(platform, "admin") && entries.some((entry) => entry.status === "queued");
    const results = standings.flatMap((row) => row.result ?? []);
    const advice = ["Enter one with ", h("code", {}, `gauntlet campaign submit ${id} FILE`), "."];
    return [
      heading(id, {
        above: link("/campaigns", "Campaigns"),
        beside: badge(campaign.status),
        actions: mayRace && button("Start a round now", () => errors.attempt(startRound)),
      }),
      errors.element,
      campaign.cause && notice("bad", campaign.cause),
      results.length > 0 && card("Standings", resultsTable(results, leader_id, entries)),
      entries.length ? card("Entries", entriesTable(entries)) : emptyState("No patches yet", advice),
      columns(
        stack(card("Rules", rules(campaign.spec)), card("Rounds", roundsTable(rounds))),
        stack(card("Baseline", timeline(campaign.timeline)), buildCard("The baseline's build", campaign.baseline)),
      ),
    ];
  };

  const view = await live(read, draw, ({ campaign }) => isUnfinished(campaign.timeline));
  return view.element;
}

/** @type {(entries: api.Entry[]) => Node} */
const entriesTable = (entries) =>
  table("Entries", entries.toReversed(), [
    { title: "Entry", cell: (it) => linkTo("entries", it.id) },
    { title: "Status", cell: (it) => badge(it.status) },
    {
      title: "Stages",
      kind: "number",
      cell: ({ timeline }) => `${timeline.filter((it) => it.state === "succeeded").length} of ${timeline.length}`,
    },
    { title: "Title", kind: "prose", cell: (it) => [it.title || format.DASH, it.cause && h("small", {}, it.cause)] },
    { title: "Submitter", cell: (it) => it.submitter },
    { title: "Committed", cell: (it) => format.time(it.commit_time) },
  ]);

/** @type {(rounds: api.Round[]) => Node} */
function roundsTable(rounds) {
  if (!rounds.length) return muted("None has been held yet.");
  return table("Rounds", rounds.toReversed(), [
    { title: "Round", cell: (it) => linkTo("rounds", it.id) },
    { title: "Status", cell: (it) => badge(isUnfinished(it.timeline) ? "running" : it.race ? "scored" : "failed") },
    { title: "New entries", kind: "number", cell: (it) => it.entry_ids.length },
  ]);
}

/** @type {(spec: api.CampaignSpec | null) => Content} */
const rules = (spec) =>
  spec &&
  facts([
    ["Engine", spec.engine?.repository],
    ["Commit", h("code", {}, spec.engine?.commit)],
    ["May touch", h("code", {}, spec.allowed_paths.join(", "))],
    ["May not touch", spec.forbidden_paths.length > 0 && h("code", {}, spec.forbidden_paths.join(", "))],
    ["Model", spec.model],
    [
      "Workload",
      `${spec.workload?.prompts} prompts of ${spec.workload?.input_tokens} tokens, up to ${spec.workload?.output_tokens} out`,
    ],
    ["p99 first token", `At most ${format.milliseconds(spec.thresholds?.p99_first_token_ms)}`],
    ["p99 gap", `At most ${format.milliseconds(spec.thresholds?.p99_gap_ms)}`],
    [
      "A round starts",
      `At ${format.counted(spec.round_entries ?? 0, "entry", "entries")}, or after ${format.seconds(spec.round_wait_seconds)}`,
    ],
  ]);
