import { call, mayChange, requestId, stream } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import {
  button,
  card,
  columns,
  emptyState,
  fold,
  heading,
  linkTo,
  muted,
  pathOf,
  stack,
  verbatim,
} from "../parts/basics.js";
import { candidatesTable } from "../parts/candidates.js";
import { personaFields, settingsFields } from "../parts/chat-settings.js";
import { Errors, form, messageBox, textArea } from "../parts/form.js";

/**
 * @import { Content } from "../lib/dom.js"
 * @import { Turn } from "../parts/chat-settings.js"
 */

/** @type {import("../main.js").Page} */
export default async function tryOut({ id, platform }) {
  const submission = await call("IntakeService/GetSubmission", { id });
  const above = linkTo("submissions", id);
  if (submission.status !== "deployed" && submission.status !== "inactive") {
    const why = `Only a live submission chats, and this one's status is "${format.words(submission.status)}".`;
    return [heading("Try-out", { above }), emptyState("It cannot chat", why, linkTo("submissions", id))];
  }
  const [errors, persona, settings] = [new Errors(), personaFields(), settingsFields(submission.spec)];
  const [transcript, box] = [h("div", { class: "transcript" }), messageBox("Say something")];
  const candidates = stack(muted("Each reply is the best of several. They appear here with their rewards."));
  /** @type {Turn[]} */
  let turns = [];

  const show = (/** @type {Turn[]} */ next) => {
    turns = next;
    const remove = (/** @type {Turn} */ turn) => {
      show(turns.filter((other) => other !== turn));
      box.focus();
    };
    const bubbles = turns.map((turn, index) => editableTurn(turn, index, remove));
    fill(transcript, bubbles.length ? bubbles : emptyState("No messages yet", "You can edit any turn, the bot's too."));
  };

  /** @type {(history: Turn[]) => Promise<void>} */
  const answer = async (history) => {
    const request = { submission_id: id, ...persona.read(history), ...settings.read() };
    const drafts = h("ol", { class: "drafts" });
    fill(candidates, muted("Writing…"), drafts);
    try {
      for await (const { delta, reply } of stream("InferenceService/StreamChat", request)) {
        while (delta && drafts.children.length <= delta.index) drafts.append(h("li"));
        if (delta) drafts.children[delta.index].append(delta.text);
        if (!reply) continue;
        show([...history, { isBot: true, message: reply.reply }]);
        fill(candidates, choices(reply));
      }
    } finally {
      if (drafts.isConnected) fill(candidates, muted("There was no reply."));
    }
  };

  // Nothing typed is lost if the call fails.
  const send = async () => {
    const message = box.value.trim();
    if (message) show([...turns, { isBot: false, message }]);
    box.value = "";
    if (turns.length) await answer(turns);
  };
  const again = async () => turns.length && answer(turns.at(-1)?.isBot ? turns.slice(0, -1) : turns);

  const resubmit = async () => {
    const request = { id, changes: settings.read(), request_id: requestId(), cause: "settings from a try-out" };
    const made = await call("IntakeService/ResubmitSubmission", request);
    location.assign(`/console${pathOf("submissions", made.id)}`);
  };

  show([]);
  const buttons = h(
    "div",
    { class: "actions" },
    h("button", { class: "primary" }, "Send"),
    button("Reply again", () => errors.attempt(again)),
    button("Clear", () => show([]), { class: "quiet" }),
  );
  const composer = form(() => errors.attempt(send), { class: "stack" }, box, buttons);
  const actions =
    mayChange(platform, submission) && button("Resubmit with these settings", () => errors.attempt(resubmit));
  return [
    heading("Try-out", { above, actions, below: "What you change here holds only for this page's requests." }),
    columns(
      stack(card("Chat", transcript, errors.element, composer), card("Candidates", candidates)),
      stack(
        card("Persona", persona.element),
        card("Generation", settings.parameters),
        !submission.spec?.endpoint && card("Formatter", settings.formatter),
      ),
    ),
  ];
}

/** @type {(turn: Turn, index: number, remove: (turn: Turn) => void) => Node} */
function editableTurn(turn, index, remove) {
  const label = `turn ${index + 1}, the ${turn.isBot ? "bot" : "user"}'s`;
  const text = textArea("turn", turn.message, { rows: 1, "aria-label": `Text of ${label}` });
  text.addEventListener("input", () => (turn.message = text.value));
  const cross = button("×", () => remove(turn), { class: "quiet", "aria-label": `Remove ${label}` });
  return h("div", { class: `turn ${turn.isBot ? "bot" : "user"}` }, text, cross);
}

/** @type {(reply: api.ChatResponse) => Content} */
function choices({ candidates, usage, model_input }) {
  return [
    candidatesTable(candidates),
    usage &&
      muted(
        `${format.counted(usage.input_tokens, "token")} in, ${usage.cached_tokens} of them cached, and ${usage.output_tokens} out, `,
        `in ${format.seconds(usage.queue_seconds + usage.compute_seconds)}.`,
      ),
    model_input && fold("model-input", "What the model read", verbatim("The model's input", model_input)),
  ];
}
