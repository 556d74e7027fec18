import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, card, columns, facts, heading, linkTo, notice, stack, tiles, traceLink } from "../parts/basics.js";
import { live } from "../parts/live.js";
import { buildCard, timeSaved } from "../parts/race.js";
import { isUnfinished, timeline } from "../parts/timeline.js";

/** @type {import("../main.js").Page} */
export default async function entryPage({ id, platform }) {
  const read = () => call("CampaignService/GetEntry", { id });
  const limits = (await call("CampaignService/GetCampaign", { id: (await read()).campaign })).spec?.thresholds;

  /** @type {(entry: api.Entry) => import("../lib/dom.js").Content} */
  const draw = (entry) => {
    const { result, upload } = entry;
    const passed = entry.timeline.filter((stage) => stage.state === "succeeded").length;
    const [saved, range] = result && !result.disqualified ? timeSaved(result) : [format.DASH];
    const details = facts([
      ["Committed", format.time(entry.commit_time)],
      ["SHA-256", h("code", {}, entry.sha256)],
      ["Size", upload && format.bytes(upload.size_bytes)],
      ["Round", entry.round_id && linkTo("rounds", entry.round_id)],
      ["Tokens", result?.token_share != null && `${format.percent(result.token_share)} of the baseline's`],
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
        beside: badge(entry.status),
        below: [entry.title, entry.submitter].filter(Boolean).join(" · "),
      }),
      entry.cause && notice("bad", h("strong", {}, `${format.title(entry.status)}: `), entry.cause),
      tiles([
        ["Time saved", saved, range],
        [
          "p99 first token",
          format.milliseconds(result?.p99_first_token_ms),
          `ceiling ${format.milliseconds(limits?.p99_first_token_ms)}`,
        ],
        ["p99 gap", format.milliseconds(result?.p99_gap_ms), `ceiling ${format.milliseconds(limits?.p99_gap_ms)}`],
        ["Stages passed", `${passed} of ${entry.timeline.length}`],
        ["Commit to settled", format.seconds(entry.settle_seconds)],
      ]),
      columns(
        card("Stages", timeline(entry.timeline)),
        stack(card("Details", details), buildCard("Build", entry.build)),
      ),
    ];
  };
  return (await live(read, draw, (entry) => isUnfinished(entry.timeline))).element;
}
