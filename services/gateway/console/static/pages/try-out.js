import { call, mayChange, stream } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { catchStrayTyping } from "../lib/presses.js";
import { button, card, columns, emptyState, fold, heading, linkTo, muted, stack, verbatim } from "../parts/basics.js";
import { candidatesTable } from "../parts/candidates.js";
import { settingsFields } from "../parts/chat-settings.js";
import { announcedDraft } from "../parts/drafts.js";
import { Errors } from "../parts/errors.js";
import { form, messageBox } from "../parts/form.js";
import { personaFields } from "../parts/persona.js";
import { preview, submit } from "../parts/submitting.js";
import { Transcript } from "../parts/transcript.js";

/**
 * @import { Content } from "../lib/dom.js"
 * @import { Turn } from "../parts/persona.js"
 */

const NO_CANDIDATES = "Each reply is the best of several. They appear here with their rewards.";

/** @type {import("../main.js").Page} */
export default async function tryOut({ id, platform }) {
  const submission = await call("IntakeService/GetSubmission", { id });
  const above = linkTo("submissions", id);
  if (submission.status !== "deployed" && submission.status !== "inactive") {
    const why = `Only a live submission chats, and this one's status is "${format.words(submission.status)}".`;
    return [heading("Try-out", { above }), emptyState("It cannot chat", why, linkTo("submissions", id))];
  }
  const [persona, settings] = [personaFields(), settingsFields(submission, { overrides: true })];
  const [chatting, resubmitting] = [new Errors(), new Errors()];
  const [box, candidates] = [messageBox("Say something"), stack(muted(NO_CANDIDATES))];
  /** @type {Turn | undefined} The last turn of the request that is under way */
  let awaitsReply;

  const giveUp = () => {
    chatting.abandon();
    fill(candidates, muted(NO_CANDIDATES));
  };
  const transcript = new Transcript((removed) => {
    if (removed === awaitsReply) giveUp();
    box.focus();
  });
  const clear = () => {
    giveUp();
    for (const turn of transcript.turns) transcript.remove(turn);
    box.focus();
  };

  /** @returns {import("../parts/submitting.js").Draft} */
  const readDraft = () => {
    /** @type {string[]} */
    const problems = [];
    return { spec: settings.read(problems), problems, earlier: submission };
  };

  /** @type {(signal: AbortSignal) => Promise<void>} */
  const answer = async (signal) => {
    const [draft, conversation] = [readDraft(), persona.read(transcript.turns)];
    // The preview throws these problems, together with any that the server finds.
    if (draft.problems.length) return void (await preview({ ...draft, conversation }));
    // A request's template variables are merged into the submission's, so send null for those that were removed.
    const stored = Object.keys(submission.spec?.generation_params?.chat_template_kwargs ?? {});
    const shown = draft.spec.generation_params;
    const chat_template_kwargs = {
      ...Object.fromEntries(stored.map((it) => [it, null])),
      ...shown?.chat_template_kwargs,
    };
    const generation_params = { ...shown, chat_template_kwargs };
    const request = { submission_id: id, ...conversation, ...draft.spec, generation_params };
    const drafts = h("ol", { class: "drafts" });
    awaitsReply = transcript.turns.at(-1);
    fill(candidates, muted("Writing…"), drafts);
    try {
      for await (const { delta, reply } of stream("InferenceService/StreamChat", request, { signal })) {
        while (delta && drafts.children.length <= delta.index) drafts.append(h("li"));
        if (delta) drafts.children[delta.index].append(delta.text);
        if (!reply) continue;
        transcript.add({ isBot: true, message: reply.reply });
        return fill(candidates, choices(reply));
      }
      throw new Error("The reply was lost on its way.");
    } finally {
      if (!signal.aborted) awaitsReply = undefined;
      if (drafts.isConnected) fill(candidates, muted("There was no reply."));
    }
  };

  /** @type {(signal: AbortSignal) => Promise<void>} */
  const send = async (signal) => {
    const message = box.value.trim();
    // Add the message to the transcript first, so that it is not lost if the call fails.
    if (message) transcript.add({ isBot: false, message });
    box.value = "";
    box.focus();
    const last = transcript.turns.at(-1);
    // With nothing typed, only a message that has no reply yet is sent again.
    if (last && !last.isBot) await answer(signal);
  };

  /** @type {(signal: AbortSignal) => Promise<void>} */
  const again = async (signal) => {
    const last = transcript.turns.at(-1);
    if (!last) return;
    // The old reply goes at once, so that nobody edits what is about to be replaced.
    if (last.isBot) transcript.remove(last);
    box.focus();
    await answer(signal).catch((error) => {
      if (last.isBot && !signal.aborted) transcript.add(last);
      throw error;
    });
  };

  catchStrayTyping(box);
  const buttons = h(
    "div",
    { class: "actions" },
    h("button", { class: "primary" }, "Send"),
    button("Reply again", () => chatting.attempt(again)),
    button("Clear", clear, { class: "quiet" }),
  );
  const composer = form(() => chatting.attempt(send), { class: "stack" }, box, buttons);
  const resubmit = () => resubmitting.attempt(() => submit(readDraft(), "settings from a try-out"));
  const actions = mayChange(platform, submission) && button("Resubmit with these settings", resubmit);
  const body = columns(
    stack(card("Chat", transcript.element, chatting.element, composer), card("Candidates", candidates)),
    stack(
      card("Persona", persona.element),
      card("Generation", settings.parameters),
      !submission.spec?.endpoint && card("Formatter", settings.formatter),
    ),
  );
  return [
    heading("Try-out", { above, actions, below: "What you change here holds only for this page's requests." }),
    resubmitting.element,
    announcedDraft(body, platform).notice,
    body,
  ];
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
