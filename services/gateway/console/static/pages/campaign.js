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
import { Errors } from "../parts/errors.js";
import { live } from "../parts/live.js";
import { buildCard, resultsTable, roundsOf, runsIn, statusOf } from "../parts/race.js";
import { table } from "../parts/table.js";
import { isUnfinished, timeline } from "../parts/timeline.js";

/** @import { Content } from "../lib/dom.js" */

/** @type {import("../main.js").Page} */
export default async function campaignPage({ id, platform }) {
  const errors = new Errors();
  const read = async () => {
    const campaign = await call("CampaignService/GetCampaign", { id });
    const [standings, entries] = await Promise.all([
      call("StandingsService/GetCampaignStandings", { campaign: id }),
      allPages("CampaignService/ListEntries", { campaign: id }),
    ]);
    return {
      campaign,
      ...standings,
      entries: entries.flatMap((it) => it.entries),
      // The rounds are read last, so that they include every round that the standings name.
      rounds: await roundsOf(id),
    };
  };
  const startRound = () => call("CampaignService/StartRound", { campaign: id }).then(view.refresh);

  /** @type {(data: Awaited<ReturnType<typeof read>>) => Content} */
  const draw = ({ campaign, leader_id, standings, entries, rounds }) => {
    const isRacing = rounds.some((round) => isUnfinished(round.timeline));
    const mayRace = may(platform, "admin") && !isRacing && entries.some((entry) => entry.status === "queued");
    const runs = new Map(runsIn(rounds).map((run) => [`${run.round.id} ${run.result.entry_id}`, run]));
    const latest = standings.flatMap((row) => runs.get(`${row.round_id} ${row.result?.entry_id}`) ?? []);
    return [
      heading(id, {
        above: link("/campaigns", "Campaigns"),
        beside: badge(campaign.status),
        actions: mayRace && button("Start a round now", () => errors.attempt(startRound)),
      }),
      errors.element,
      campaign.cause && notice("bad", campaign.cause),
      latest.length > 0 && card("Standings", resultsTable(latest, leader_id, entries)),
      entries.length ? card("Entries", entriesTable(entries)) : noEntries(campaign),
      columns(
        stack(card("Rules", rules(campaign.spec)), card("Rounds", roundsTable(rounds))),
        stack(
          card("Baseline", timeline(campaign.timeline, campaign.cause)),
          buildCard("The baseline's build", campaign.baseline),
        ),
      ),
    ];
  };

  const view = await live(read, draw, ({ campaign, rounds }) =>
    [campaign, ...rounds].some((it) => isUnfinished(it.timeline)),
  );
  return view.element;
}

/** @type {(campaign: api.Campaign) => Node} */
function noEntries({ id, status }) {
  const command = (/** @type {string} */ text) => h("code", {}, `gauntlet campaign ${text} FILE`);
  if (status === "open") return emptyState("No patches yet", ["Enter one with ", command(`submit ${id}`), "."]);
  if (status === "preparing") return emptyState("It is not open yet", "It takes patches once its baseline has raced.");
  if (status === "closed") return emptyState("It closed with no patches", "It takes no more.");
  return emptyState("It never opened", ["It takes no patches. An admin can try again with ", command("create"), "."]);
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
  if (!rounds.length) return muted("None has been held.");
  return table("Rounds", rounds.toReversed(), [
    { title: "Round", cell: (it) => linkTo("rounds", it.id) },
    { title: "Status", cell: (it) => badge(statusOf(it)) },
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
    ["Workload", `${spec.workload?.input_tokens} tokens in and up to ${spec.workload?.output_tokens} out`],
    ["Load", `Concurrency ${spec.workload?.concurrency ?? 1}, best-of ${spec.workload?.candidates ?? 1}`],
    ["p99 first token", `At most ${format.milliseconds(spec.thresholds?.p99_first_token_ms)}`],
    ["p99 gap", `At most ${format.milliseconds(spec.thresholds?.p99_gap_ms)}`],
    [
      "A round starts",
      `At ${format.counted(spec.round_entries ?? 0, "entry", "entries")}, or after ${format.seconds(spec.round_wait_seconds)}`,
    ],
  ]);
