import { call, may } from "../lib/api.js";
import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, button, card, columns, facts, heading, link, notice, tiles } from "../parts/basics.js";
import { Errors } from "../parts/errors.js";
import { live } from "../parts/live.js";
import { timeline } from "../parts/timeline.js";

/** @import { Content } from "../lib/dom.js" */

/** @type {(title: string, check: api.JudgeCheck) => [string, Content, Content]} */
const agreement = (title, check) => [title, format.percent(check.agreement), "agreement with the later votes"];

/** @type {import("../main.js").Page} */
export default async function trainingPage({ id, platform }) {
  const errors = new Errors();
  const cancel = async () => confirm(`End ${id}?`) && call("TrainingService/CancelTraining", { id }).then(view.refresh);

  /** @type {(training: api.Training) => Content} */
  const draw = (training) => {
    const { status, conclusion, reward_model, trained_check, current_check } = training;
    const use = `/submit?${new URLSearchParams({ reward_model })}`;
    const details = facts([
      ["Backbone", training.base],
      ["To beat", training.current || "The platform's judge"],
      ["Its name", reward_model && h("code", {}, reward_model)],
    ]);
    return [
      heading(id, {
        above: link("/trainings", "Trainings"),
        beside: badge(status),
        below: format.time(training.create_time),
        actions: [
          status === "pending" && may(platform, "admin") && button("Cancel", () => errors.attempt(cancel)),
          reward_model &&
            may(platform, "developer") &&
            link(use, "Submit a model with it", { class: "button primary" }),
        ],
      }),
      errors.element,
      conclusion && notice(status === "failed" ? "bad" : "info", conclusion),
      trained_check &&
        current_check &&
        tiles([agreement("The new model", trained_check), agreement("The current one", current_check)]),
      columns(card("Stages", timeline(training.timeline)), card("Details", details)),
    ];
  };
  const view = await live(
    () => call("TrainingService/GetTraining", { id }),
    draw,
    (it) => it.status === "pending",
  );
  return view.element;
}
