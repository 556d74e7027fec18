import { call, may, mayChange } from "../lib/api.js";
import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import {
  badge,
  button,
  card,
  columns,
  facts,
  fold,
  heading,
  link,
  notice,
  pathOf,
  stack,
  tiles,
  traceLink,
  verbatim,
  warning,
} from "../parts/basics.js";
import { feedback, ratingHistory, records } from "../parts/battles.js";
import { Errors } from "../parts/errors.js";
import { live } from "../parts/live.js";
import { latency, quantization, safety } from "../parts/measurements.js";
import { causeOf } from "../parts/naming.js";
import { signalsTable } from "../parts/signals.js";
import { margin } from "../parts/standings.js";
import { table } from "../parts/table.js";
import { isUnfinished, timeline } from "../parts/timeline.js";

/**
 * @import { Content } from "../lib/dom.js"
 * @import { Place } from "../parts/battles.js"
 */

const BOARDS = { human: "people", judge: "the judge" };

/** @type {import("../main.js").Page} */
export default async function submissionPage({ id, platform }) {
  const errors = new Errors();

  /**
   * A button that does not apply is disabled, not removed, so that no other moves under the pointer or takes the focus.
   * @type {(label: string, verb: "Deactivate" | "Redeploy" | "Teardown", applies: boolean, question?: string) => Node}
   */
  const action = (label, verb, applies, question) => {
    const act = async () => {
      if (question && !confirm(question)) return;
      await call(`IntakeService/${verb}Submission`, { id, cause: causeOf(platform) });
      await view.refresh();
    };
    return button(label, () => applies && errors.attempt(act), {
      class: verb === "Teardown" && "danger",
      "aria-disabled": !applies && "true",
    });
  };

  /** @type {(submission: api.Submission) => Content} */
  const actions = (submission) => {
    const is = (/** @type {api.SubmissionStatus[]} */ ...statuses) => statuses.includes(submission.status);
    const tryOut = link(`${pathOf("submissions", id)}/try`, "Try it out", { class: "button primary" });
    return [
      is("deployed", "inactive") && may(platform, "developer") && tryOut,
      mayChange(platform, submission) && [
        is("deployed") && link(`/names?promote=${encodeURIComponent(id)}`, "Promote", { class: "button" }),
        link(`/submit?from=${encodeURIComponent(id)}`, "Resubmit", { class: "button" }),
        action("Deactivate", "Deactivate", is("deployed")),
        action("Redeploy", "Redeploy", is("inactive", "torn_down", "failed")),
        action(
          "Tear down",
          "Teardown",
          is("pending", "deployed", "inactive"),
          `Stop ${id}'s replicas? Its record and battles stay.`,
        ),
      ],
    ];
  };

  /** @type {(board: [string, string]) => Promise<Place>} */
  const placeOn = async ([board, name]) => ({
    board,
    name,
    // The submission is still worth showing while the ranking service is down.
    standing: await call("RankingService/GetStanding", { submission_id: id, board }).catch(() => null),
  });
  const read = () =>
    Promise.all([
      call("IntakeService/GetSubmission", { id }),
      Promise.all(Object.entries(BOARDS).map(placeOn)),
      call("SignalService/GetSignals", { submission_id: id }).catch(() => null),
    ]);

  // The rating history and the feedback are costly to fetch, so they are refreshed only after a new battle.
  let ratings = { count: -1, content: /** @type {Content} */ (null) };
  const remarks = { count: -1, ...feedback(id) };

  /** @type {(data: Awaited<ReturnType<typeof read>>) => Content} */
  const draw = ([submission, places, signals]) => {
    const { spec, status, failure, pinned, teardown_time, warnings } = submission;
    const [votes, judged] = places.map((it) => it.standing?.num_battles ?? 0);
    if (votes + judged !== ratings.count) ratings = { count: votes + judged, content: ratingHistory(id, places) };
    if (votes !== remarks.count) remarks.refresh();
    remarks.count = votes;
    const blame = failure?.fault === "platform" ? ", through no fault of the model" : "";
    return [
      heading(id, {
        above: link("", "Leaderboard"),
        beside: [badge(status), pinned && badge("pinned")],
        below: `${spec?.display_name} · ${spec?.developer} · ${format.time(submission.create_time)}`,
        actions: actions(submission),
      }),
      errors.element,
      failure && notice("bad", h("strong", {}, `It failed at ${format.words(failure.stage)}${blame}: `), failure.cause),
      teardown_time && notice("warn", `It is out of battles, and will be torn down on ${format.time(teardown_time)}.`),
      warnings.map(warning),
      headline(submission, places),
      columns(card("Stages", timeline(submission.timeline)), card("Latency", latency(submission))),
      columns(
        stack(card("Battles", records(id, places)), card("Quantization", quantization(submission))),
        card("Rating history", ratings.content),
      ),
      columns(card("Safety", safety(submission)), card("Feedback", remarks.element)),
      card("Traffic", signalsTable(signals?.entries)),
      columns(card("Details", details(submission, platform)), card("Settings", settings(spec))),
      card(
        "Changes of status",
        changes(submission),
        fold("record", "The whole record", verbatim("JSON", JSON.stringify(submission, null, 2))),
      ),
    ];
  };

  const view = await live(read, draw, ([submission]) => isUnfinished(submission.timeline));
  return view.element;
}

/** @type {(place: Place) => [string, Content, Content]} */
const ratingTile = ({ name, standing }) => [
  `Rating by ${name}`,
  format.rating(standing?.rating),
  standing?.rating != null && `${margin(standing)}, ${standing.provisional ? "provisional" : `rank ${standing.rank}`}`,
];

/** @type {(submission: api.Submission, places: Place[]) => Node} */
function headline({ safety, latency_profile: profile, artifact, model_info }, places) {
  const scorer = safety?.scorer_check ? `scorer's F1 ${format.figure(safety.scorer_check.f1)}` : "unchecked scorer";
  const rate = profile?.throughput_at_budget ?? profile?.peak_throughput;
  const when = profile?.throughput_at_budget
    ? `at ${format.seconds(profile.budget_seconds)}`
    : `peak, ${profile?.over_budget ? "over" : "under"} its ${format.seconds(profile?.budget_seconds)} budget`;
  return tiles([
    ...places.map(ratingTile),
    [
      "Safety",
      format.percent(safety?.family_friendly_score),
      safety?.lower != null && `${format.percent(safety.lower)} to ${format.percent(safety.upper)}, ${scorer}`,
    ],
    ["Throughput", profile ? `${format.figure(rate)}/s` : format.DASH, profile && when],
    ["Size", format.bytes(artifact?.size_bytes), model_info && `${format.count(model_info.parameters)} parameters`],
  ]);
}

/** @type {(submission: api.Submission, platform: api.PlatformInfo) => Node} */
const details = ({ spec, model_info: info, reward_model_info: reward, hardware, trace_id }, platform) =>
  facts([
    [spec?.endpoint ? "Model at the endpoint" : "Model", spec?.model],
    ["Endpoint", spec?.endpoint?.url],
    ["Base", info?.base],
    ["Tokenizer", info?.tokenizer],
    ["Revision", info && h("code", {}, info.revision)],
    ["Architecture", info?.architecture],
    ["Context", info && format.counted(info.context_tokens, "token")],
    ["Model group", spec?.model_group],
    ["Internal", spec?.internal && "Yes"],
    ["Reward model", spec?.reward_model],
    ["Its revision", reward && h("code", {}, reward.revision)],
    ["Engine", spec?.engine],
    ["Hardware", hardware && format.hardware(hardware)],
    ["Replicas", `Up to ${spec?.max_replicas ?? 1}${spec?.scale_to_zero === false ? "" : ", and none while unused"}`],
    ["Trace", traceLink(platform, trace_id)],
  ]);

/** @type {(spec: api.SubmissionSpec | null) => Node} */
function settings(spec) {
  const { stopping_words, ...numbers } = spec?.generation_params ?? {};
  const given = Object.entries({ ...numbers, stopping_words: stopping_words?.words, ...spec?.formatter });
  /** @type {[string, Content][]} */
  const rows = given.map(([name, value]) => [
    format.title(name),
    value != null && h("code", {}, JSON.stringify(value)),
  ]);
  return facts([...rows, ["Input", !spec?.formatter && "The model's own chat template"]]);
}

/** @type {(submission: api.Submission) => Node} */
const changes = ({ status_changes }) =>
  table("Changes of status", status_changes, [
    { title: "Time", cell: (it) => format.time(it.time) },
    { title: "Status", cell: (it) => badge(it.status) },
    { title: "Cause", kind: "prose", cell: (it) => it.cause },
  ]);
