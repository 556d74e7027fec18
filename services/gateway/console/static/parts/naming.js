// The forms that change a name.

import { allPages, call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { button, card, columns } from "./basics.js";
import { announcedDraft } from "./drafts.js";
import { Errors, refusal } from "./errors.js";
import { field, fieldGrid, form, input, numberIn, select, shareIn } from "./form.js";

/** @type {(platform: api.PlatformInfo) => string} */
export const causeOf = (platform) => `${platform.caller?.name}, in the console`;

/** @type {(name: string, chosen?: string | null) => Promise<HTMLSelectElement>} */
export async function liveSubmissions(name, chosen) {
  const request = { statuses: [/** @type {const} */ ("deployed")], newest_first: true, brief: true };
  const all = (await allPages("IntakeService/ListSubmissions", request)).flatMap((page) => page.submissions);
  return select(name, [["", "Choose one"], ...all.map(({ id }) => /** @type {[string, string]} */ ([id, id]))], chosen);
}

/** @type {(name: api.StableName, platform: api.PlatformInfo, refresh: () => Promise<void>) => Promise<Node>} */
export async function changeForms(name, platform, refresh) {
  const [{ id }, cause, submission] = [name, causeOf(platform), await liveSubmissions("submission_id")];
  const [choosing, saving] = [new Errors(), new Errors()];

  /** @type {(change: (submission_id: string) => Promise<unknown> | false) => unknown} */
  const withChosen = (change) =>
    choosing.attempt(async () => {
      if (!submission.value) throw refusal(["submission_id: choose one"]);
      if (await change(submission.value)) submission.value = "";
      await refresh();
    });
  const challenge = () => withChosen((it) => call("IntakeService/UpdateChallengers", { id, add: [it], cause }));
  const promote = () =>
    withChosen(
      (submission_id) =>
        confirm(`Send ${id}'s users to ${submission_id}?`) &&
        call("IntakeService/Promote", { id, submission_id, cause }),
    );

  const share = input("challenger_share", name.challenger_share ?? 0.1);
  const deadline = input("challenger_deadline_seconds", name.challenger_deadline_seconds ?? 30, {
    inputmode: "numeric",
  });
  const isAutomatic = input("auto_promote", null, { type: "checkbox", checked: name.auto_promote });
  const save = async () => {
    /** @type {string[]} */
    const problems = [];
    const [challenger_share, challenger_deadline_seconds] = [shareIn(share, problems), numberIn(deadline, problems)];
    if (problems.length) throw refusal(problems);
    const policy = { challenger_share, challenger_deadline_seconds, auto_promote: isAutomatic.checked };
    await call("IntakeService/UpdateChallengers", { id, ...policy, cause });
    draft.rebase();
    await refresh();
  };

  const actions = (/** @type {Node[]} */ ...buttons) => h("div", { class: "actions" }, buttons);
  const policy = form(
    () => saving.attempt(save),
    {},
    card(
      "Policy",
      fieldGrid(
        field("Challengers' share", share, "From 0 to 1, or from 0% to 100%."),
        field("Deadline, s", deadline, "Then the champion answers."),
      ),
      field("Promote a challenger that people prefer", isAutomatic),
      actions(h("button", {}, "Save")),
      saving.element,
    ),
  );
  const draft = announcedDraft(policy, platform);
  if (draft.notice) saving.element.append(draft.notice);
  return columns(
    card(
      "Try or promote",
      field("Submission", submission, "A challenger reaches people once the judge has compared it with the champion."),
      actions(button("Add as challenger", challenge, { class: "primary" }), button("Promote", promote)),
      choosing.element,
    ),
    policy,
  );
}
