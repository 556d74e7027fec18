import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, card, columns, facts, heading, linkTo, notice, stack, tiles, traceLink } from "../parts/basics.js";
import { live } from "../parts/live.js";
import { buildCard, defends, resultsTable, roundsOf, runsIn, timeSaved } from "../parts/race.js";
import { isUnfinished, timeline } from "../parts/timeline.js";

/** @type {import("../main.js").Page} */
export default async function entryPage({ id, platform }) {
  const { campaign } = await call("CampaignService/GetEntry", { id });
  const limits = (await call("CampaignService/GetCampaign", { id: campaign })).spec?.thresholds;
  const read = async () => {
    const entry = await call("CampaignService/GetEntry", { id });
    const [{ leader_id }, rounds] = await Promise.all([
      call("StandingsService/GetCampaignStandings", { campaign }),
      roundsOf(campaign),
    ]);
    return { entry, leads: leader_id === id, runs: runsIn(rounds).filter((it) => it.result.entry_id === id) };
  };

  /** @type {(data: Awaited<ReturnType<typeof read>>) => import("../lib/dom.js").Content} */
  const draw = ({ entry, leads, runs }) => {
    // The figures are those of its latest race, as in the standings.
    const [latest, { upload }] = [runs.at(-1), entry];
    const result = latest?.result;
    const passed = entry.timeline.filter((stage) => stage.state === "succeeded").length;
    const [saved, range] = result ? timeSaved(result) : [format.DASH];
    const when = latest && `in ${latest.round.id}${defends(latest) ? ", where it raced again as leader" : ""}`;
    const details = facts([
      ["Committed", format.time(entry.commit_time)],
      ["SHA-256", h("code", {}, entry.sha256)],
      ["Size", upload && format.bytes(upload.size_bytes)],
      ["Round", !latest && entry.round_id && linkTo("rounds", entry.round_id)],
      ["Tokens", result?.token_share != null && `${format.percent(result.token_share)} of the baseline's`],
      ["Bouts", !!result?.bouts && `${result.bouts}`],
      ["Ran in whole runs, since", result?.whole_runs_cause],
      [
        "Missed tokens",
        result?.miss_share != null &&
          `${format.percent(result.miss_share)}, with a ceiling of ${format.percent(result.max_miss_share)}`,
      ],
      [
        "Mean log-probability",
        result?.mean_logprob != null &&
          `${format.figure(result.mean_logprob)}, with a floor of ${limits?.min_mean_logprob}`,
      ],
      [
        "Distinct n-grams",
        result?.distinct_share != null &&
          `${format.percent(result.distinct_share)}, with a floor of ${format.percent(limits?.min_distinct_share)}`,
      ],
      ["Trace", traceLink(platform, entry.trace_id)],
    ]);
    return [
      heading(id, {
        above: ["Campaign ", linkTo("campaigns", entry.campaign)],
        beside: [badge(entry.status), leads && badge("leads", "good")],
        below: [entry.title, entry.submitter].filter(Boolean).join(" · "),
      }),
      entry.cause &&
        notice(
          "bad",
          h("strong", {}, `${format.title(entry.status)}${result?.disqualified ? ` ${when}` : ""}: `),
          entry.cause,
        ),
      tiles([
        ["Time saved", saved, result?.disqualified ? when : result && `${range}, ${when}`],
        [
          "p99 first token",
          format.milliseconds(result?.p99_first_token_ms),
          `ceiling ${format.milliseconds(limits?.p99_first_token_ms)}`,
        ],
        ["p99 gap", format.milliseconds(result?.p99_gap_ms), `ceiling ${format.milliseconds(limits?.p99_gap_ms)}`],
        ["Stages passed", `${passed} of ${entry.timeline.length}`],
        ["Commit to settled", format.seconds(entry.settle_seconds)],
      ]),
      latest && card("Races", resultsTable(runs)),
      columns(
        card("Stages", timeline(entry.timeline, entry.cause)),
        stack(card("Details", details), buildCard("Build", entry.build)),
      ),
    ];
  };
  return (await live(read, draw, ({ entry }) => isUnfinished(entry.timeline))).element;
}
