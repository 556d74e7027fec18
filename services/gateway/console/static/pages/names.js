import { call, may } from "../lib/api.js";
import { keepDraft } from "../lib/drafts.js";
import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { card, emptyState, heading, linkTo, pathOf } from "../parts/basics.js";
import { Errors } from "../parts/errors.js";
import { field, fieldGrid, form, input } from "../parts/form.js";
import { live } from "../parts/live.js";
import { causeOf, liveSubmissions } from "../parts/naming.js";
import { table } from "../parts/table.js";

/** @type {(list: api.ListNamesResponse) => Node} */
function draw({ names }) {
  if (!names.length) return emptyState("No names yet", "Promote a live submission to make one.");
  const rows = table("Names", names, [
    { title: "Name", cell: (it) => linkTo("names", it.id) },
    { title: "Champion", cell: (it) => linkTo("submissions", it.champion) },
    { title: "Rolls back to", cell: (it) => (it.previous ? linkTo("submissions", it.previous) : format.DASH) },
    { title: "Challengers", kind: "number", cell: (it) => it.challengers.length },
    { title: "Owner", cell: (it) => it.owner || "admins" },
  ]);
  return card("All names", rows);
}

/** @type {(platform: api.PlatformInfo, chosen: string | null) => Promise<Node>} */
async function promotion(platform, chosen) {
  const [errors, name] = [new Errors(), input("id", "", { placeholder: "chat" })];
  const submission = await liveSubmissions("submission_id", chosen);
  const promote = async () => {
    const request = { id: name.value.trim(), submission_id: submission.value, cause: causeOf(platform) };
    const { names } = await call("IntakeService/ListNames", {});
    const taken = names.find((it) => it.id === request.id.toLowerCase());
    if (taken && !confirm(`${taken.id} points to ${taken.champion}. Send its users to ${submission.value}?`)) return;
    const made = await call("IntakeService/Promote", request);
    draft.forget();
    location.assign(`/console${pathOf("names", made.id)}`);
  };
  const fields = fieldGrid(field("Submission", submission), field("Name", name));
  const buttons = h("div", { class: "actions" }, h("button", { class: "primary" }, "Promote"));
  const element = form(() => errors.attempt(promote), {}, card("Promote", fields, buttons, errors.element));
  const draft = keepDraft(element, platform);
  return element;
}

/** @type {import("../main.js").Page} */
export default async function names({ query, platform }) {
  const [view, promoting] = await Promise.all([
    live(() => call("IntakeService/ListNames", {}), draw),
    may(platform, "developer") && promotion(platform, query.get("promote")),
  ]);
  const below = "Clients call a name, and its owner points it at one submission after another.";
  return [heading("Names", { below }), view.element, promoting];
}
