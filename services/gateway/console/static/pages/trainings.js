import { call, may, requestId } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { keepDraft } from "../lib/drafts.js";
import * as format from "../lib/format.js";
import { badge, button, card, emptyState, heading, linkTo, notice, pathOf } from "../parts/basics.js";
import { Errors } from "../parts/errors.js";
import { field, fieldGrid, form, input } from "../parts/form.js";
import { live } from "../parts/live.js";
import { exportPreferences } from "../parts/preferences.js";
import { table } from "../parts/table.js";

/** @type {(page: api.ListTrainingsResponse) => Node} */
function draw({ trainings }) {
  if (!trainings.length) return emptyState("No trainings yet", "An admin can start one once people have voted.");
  const rows = table("Trainings", trainings, [
    { title: "Training", cell: (it) => linkTo("trainings", it.id) },
    { title: "Status", cell: (it) => badge(it.status) },
    { title: "Started", cell: (it) => format.time(it.create_time) },
    { title: "Conclusion", kind: "prose", cell: (it) => it.conclusion },
  ]);
  return card("Latest trainings", rows);
}

/** @type {(platform: api.PlatformInfo) => Node} */
function starting(platform) {
  const base = input("base", "", { placeholder: "HuggingFaceTB/SmolLM2-135M-Instruct" });
  const current = input("current", "", { placeholder: "The platform's judge" });
  const [errors, request_id] = [new Errors(), requestId()];
  const start = async () => {
    const request = { base: base.value.trim(), current: current.value.trim(), request_id };
    const made = await call("TrainingService/CreateTraining", request);
    draft.forget();
    location.assign(`/console${pathOf("trainings", made.id)}`);
  };
  const fields = fieldGrid(field("Backbone", base), field("Reward model to beat", current));
  const buttons = h("div", { class: "actions" }, h("button", { class: "primary" }, "Train"));
  const element = form(() => errors.attempt(start), {}, card("Train a reward model", fields, buttons, errors.element));
  const draft = keepDraft(element, platform);
  return element;
}

/** @type {import("../main.js").Page} */
export default async function trainings({ platform }) {
  const [errors, outcome] = [new Errors(), h("div", { role: "status" })];
  const exportVotes = async () => {
    const { rows, withoutText } = await exportPreferences();
    const omitted = withoutText > 0 && ` Left out, as their text is erased or not yours to read: ${withoutText}.`;
    fill(outcome, notice("info", `Exported ${format.counted(rows, "vote")}.`, omitted));
  };
  const view = await live(() => call("TrainingService/ListTrainings", {}), draw);
  return [
    heading("Trainings", {
      below: "A reward model learns from the earlier votes, and is offered if it wins on the later ones.",
      actions: may(platform, "developer") && button("Export votes for TRL", () => errors.attempt(exportVotes)),
    }),
    errors.element,
    outcome,
    view.element,
    may(platform, "admin") && starting(platform),
  ];
}
