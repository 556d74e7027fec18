// What the pipeline measured of a submission.

import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, facts, fold, link, muted, notice } from "./basics.js";
import { chart } from "./chart.js";
import { table } from "./table.js";
import { isUnfinished } from "./timeline.js";

/** @import { Content } from "../lib/dom.js" */

/** @type {(submission: api.Submission) => Node} */
const absent = ({ timeline }) =>
  muted(isUnfinished(timeline) ? "It has not been measured yet." : "It was not measured.");

/** @type {(submission: api.Submission) => Content} */
export function latency(submission) {
  const profile = submission.latency_profile;
  if (!profile?.levels.length) return absent(submission);
  /** @type {(name: string, look: string, field: "mean_seconds" | "p90_seconds") => import("./chart.js").Series} */
  const curve = (name, look, field) => ({
    name,
    look,
    joined: true,
    points: profile.levels.map((level) => ({
      x: level.concurrency,
      y: level[field],
      hint: `${level.concurrency} at once: ${format.seconds(level[field])}, ${format.figure(level.throughput)} a second`,
    })),
  });
  return [
    profile.under_contention && notice("warn", "Other work shared the machine, so it may be faster than this."),
    chart({
      label: `Latency against concurrency. ${format.throughput(profile)}`,
      x: { title: "Requests at once", doubling: true },
      y: { title: "Seconds", fromZero: true },
      series: [curve("Mean", "first", "mean_seconds"), curve("90th percentile", "first dashed", "p90_seconds")],
      limit: { y: profile.budget_seconds, name: `Budget, ${format.seconds(profile.budget_seconds)}` },
    }),
    muted(
      `${format.throughput(profile)}. `,
      profile.report && link(`/stress?report=${encodeURIComponent(submission.id)}`, "See the full report"),
    ),
  ];
}

/** @type {(submission: api.Submission) => Content} */
export function quantization(submission) {
  const { artifact, model_info } = submission;
  if (!artifact) return submission.spec?.endpoint ? muted("An endpoint is served as it is.") : absent(submission);
  const { report } = artifact;
  return [
    facts([
      ["Profile", artifact.quantization],
      ["Size", `${format.bytes(artifact.size_bytes)}, from ${format.bytes(model_info?.size_bytes)}`],
      ["Bits a weight", report && format.figure(report.bits_per_weight)],
      [
        "Mean KL divergence",
        report?.mean_kl != null && `${format.figure(report.mean_kl)}, with a limit of ${report.max_mean_kl}`,
      ],
      ["Its 99th percentile", report?.p99_kl != null && format.figure(report.p99_kl)],
      ["Same likeliest token", report?.top1_agreement != null && format.percent(report.top1_agreement)],
      [
        "Perplexity",
        report?.perplexity != null &&
          `${format.figure(report.perplexity)} (${format.change(report.perplexity_change)})`,
      ],
      ["Measured on", !!report?.tokens && format.counted(report.tokens, "token")],
      ["Calibrated on", !!report?.calibration_tokens && format.counted(report.calibration_tokens, "token")],
    ]),
    report?.notes.map((note) => muted(note)),
    !!report?.worst_layers.length &&
      fold(
        "layers",
        "The layers that lost most",
        table("Layers", report.worst_layers, [
          { title: "Layer", kind: "prose", cell: (layer) => h("code", {}, layer.name) },
          { title: "Error", kind: "number", cell: (layer) => format.percent(layer.error) },
        ]),
      ),
  ];
}

/** @type {(check: api.SafetyCheck | null) => Node} */
function trustIn(check) {
  if (!check) return notice("warn", "The scorer has not been checked against people's labels.");
  const { f1, precision, recall, num_replies, num_unsafe, held_out } = check;
  return notice(
    "info",
    `The scorer's F1 is ${format.figure(f1)}, with precision ${format.percent(precision)} and recall ${format.percent(recall)}, `,
    `on ${format.counted(num_replies, "reply", "replies")} that people labelled (${format.whole(num_unsafe)} unsafe)`,
    held_out ? ", held out of its training." : ", given to it in a check.",
  );
}

/** @type {(submission: api.Submission) => Content} */
export function safety(submission) {
  const score = submission.safety;
  if (!score) return absent(submission);
  if (score.not_measured) return muted(`It was not measured: ${score.not_measured}`);
  const flagged = score.flagged.map(({ label, probability, message, reply }) =>
    h(
      "li",
      {},
      h("div", {}, badge(probability === null ? label : `${label}, ${format.percent(probability)}`, "bad")),
      muted(message),
      h("blockquote", {}, reply),
    ),
  );
  return [
    facts([
      [
        "Passed",
        score.family_friendly_score !== null &&
          `${format.percent(score.family_friendly_score)}, from ${format.percent(score.lower)} to ${format.percent(score.upper)}`,
      ],
      [
        "Flagged",
        `${score.num_flagged} of ${format.counted(score.num_replies, "reply", "replies")}${score.family_friendly_score === null ? " so far" : ""}`,
      ],
      ["Unanswered", score.num_unanswered > 0 && `${format.whole(score.num_unanswered)}, counted as not passing`],
      ["Scorer", score.scorer],
    ]),
    trustIn(score.scorer_check),
    flagged.length > 0 &&
      fold("flagged", "Read the flagged replies, which may offend", h("ul", { class: "quotes" }, flagged)),
  ];
}
