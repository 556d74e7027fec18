import { call } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { keepDraft } from "../lib/drafts.js";
import { catchStrayTyping } from "../lib/presses.js";
import {
  badge,
  button,
  card,
  emptyState,
  fold,
  heading,
  link,
  linkTo,
  loading,
  muted,
  notice,
  stack,
} from "../parts/basics.js";
import { Errors } from "../parts/errors.js";
import { field, form, input, messageBox } from "../parts/form.js";
import { personaFields } from "../parts/persona.js";

/**
 * @import { Content } from "../lib/dom.js"
 * @import { Turn } from "../parts/persona.js"
 */

/**
 * The vote buttons. Each one's keyboard shortcut is its position, from 1.
 * @type {[api.Outcome, string][]}
 */
const VOTES = [
  ["left", "A is better"],
  ["right", "B is better"],
  ["tie", "Tie"],
  ["both_bad", "Both are bad"],
];
const SKIP_VOTE = "You have not voted on these replies. Send your message with no vote, and go on from reply A?";

/** @type {import("../main.js").Page} */
export default async function arena({ query, platform }) {
  const name = query.get("name") ?? "";
  const who = name ? `The champion of ${name} and a challenger` : "Two live models";
  const top = heading("Arena", { below: `${who} answer you. You learn which they are after you vote.` });
  const live = await call("IntakeService/ListSubmissions", { statuses: ["deployed"], page_size: 1, brief: true });
  if (live.total_size < 2) {
    const submit = link("/submit", "Submit a model", { class: "button primary" });
    return [
      top,
      emptyState(
        "A battle takes two live models",
        live.total_size ? "There is only one." : "There is none yet.",
        submit,
      ),
    ];
  }

  const [errors, persona, box] = [new Errors(), personaFields(), messageBox("Say something to both")];
  // With neither a key nor a user, each vote would count as another person's.
  const user = input("user", "", { placeholder: !platform.uses_keys && "local" });
  const transcript = h("div", { class: "transcript" });
  const stage = h("div", { class: "stack", role: "group", "aria-label": "The battle", "aria-live": "polite" });
  /** @type {Turn[]} What the next message follows */
  let turns = [];
  let awaitsVote = false;

  /** @type {(history: Turn[], content: Content) => void} */
  const show = (history, content) => {
    const bubble = (/** @type {Turn} */ { isBot, message }) =>
      h("div", { class: `turn ${isBot ? "bot" : "user"}` }, h("p", {}, message));
    fill(transcript, history.map(bubble));
    fill(stage, content);
  };

  const begin = () => {
    errors.abandon();
    [turns, awaitsVote] = [[], false];
    const advice = [
      "Ask what you would really ask. ",
      "A model's name in a reply is shown as [name], and a model that fails to reply loses with no vote.",
    ];
    show([], emptyState("Begin a conversation", advice));
    box.focus();
  };

  /** @type {(history: Turn[], battle: api.BlindBattle) => void} */
  const offer = (history, { id, left_reply, right_reply }) => {
    const remark = input("feedback", "", { spellcheck: "true" });
    const goOnFrom = (/** @type {string} */ message) => (turns = [...history, { isBot: true, message }]);
    /** @type {(outcome: api.Outcome, signal: AbortSignal) => Promise<void>} */
    const cast = async (outcome, signal) => {
      box.focus();
      // The feedback is sent with the vote, so any later edit would be lost.
      remark.disabled = true;
      // This call gets no abort signal, since starting a new conversation should not cancel the vote.
      const sent = call("RankingService/CastVote", { battle_id: id, outcome, feedback: remark.value.trim() });
      const ended = await sent.finally(() => (remark.disabled = false));
      signal.throwIfAborted();
      goOnFrom(outcome === "right" ? right_reply : left_reply);
      awaitsVote = false;
      show(history, revealed(ended));
    };
    goOnFrom(left_reply);
    awaitsVote = true;
    show(history, [
      sides([left_reply, right_reply]),
      field("Why? (optional)", remark),
      ballot((outcome) => errors.attempt((signal) => cast(outcome, signal))),
    ]);
  };

  /** @type {(signal: AbortSignal) => Promise<void>} */
  const send = async (signal) => {
    const message = box.value.trim();
    box.focus();
    if (!message || (awaitsVote && !confirm(SKIP_VOTE))) return;
    const history = [...turns, { isBot: false, message }];
    const before = [transcript, stage].map((it) => [...it.childNodes]);
    box.value = "";
    show(history, h("div", { class: "sides" }, loading(), loading()));
    try {
      const request = { conversation: persona.read(history), name, user: user.value.trim() || user.placeholder };
      offer(history, await call("RankingService/CreateBattle", request, { signal }));
    } catch (error) {
      if (signal.aborted) return;
      // Restore the page, and put the message back before whatever has been typed since.
      [transcript, stage].forEach((it, index) => fill(it, before[index]));
      putBefore(box, message);
      throw error;
    }
  };

  catchStrayTyping(box);
  begin();
  const buttons = [h("button", { class: "primary" }, "Send"), button("New conversation", begin, { class: "quiet" })];
  const composer = form(() => errors.attempt(send), { class: "stack" }, box, h("div", { class: "actions" }, buttons));
  const hint = "People who share a key give their names here, since all of one voter's votes count as one.";
  const element = card(
    "Conversation",
    transcript,
    stage,
    errors.element,
    composer,
    fold("persona", "Give the bot a persona", persona.element),
    fold("voter", "Say who votes", field("Voter", user, hint)),
  );
  // A restored field applies to the next battle, so it must be in sight.
  keepDraft(element, platform);
  for (const it of element.querySelectorAll("details")) {
    it.open = [...it.querySelectorAll("[name]")].some((control) => Object(control).value);
  }
  return [top, element];
}

/**
 * Prepends `text` to the box, keeping the caret at the same place in the existing text.
 * @type {(box: HTMLTextAreaElement, text: string) => void}
 */
function putBefore(box, text) {
  const { value, selectionStart, selectionEnd } = box;
  const added = value ? `${text}\n` : text;
  box.value = added + value;
  box.setSelectionRange(added.length + selectionStart, added.length + selectionEnd);
}

/**
 * A digit votes only while one of these buttons has the focus. Anywhere else it may be the start of a message.
 * @type {(vote: (outcome: api.Outcome) => unknown) => Content}
 */
function ballot(vote) {
  const buttons = VOTES.map(([outcome, label], index) =>
    button([h("kbd", { "aria-hidden": "true" }, index + 1), label], () => vote(outcome), {
      "aria-keyshortcuts": index + 1,
    }),
  );
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    const choice = VOTES[Number(event.key) - 1];
    if (!choice || event.ctrlKey || event.altKey || event.metaKey) return;
    event.preventDefault();
    vote(choice[0]);
  };
  return [
    h("div", { class: "votes", onkeydown }, buttons),
    muted("To vote with the keyboard, press Shift+Tab in the message box and then 1 to 4."),
  ];
}

/** @type {(replies: string[], names?: Content[], outcome?: api.Outcome) => Node} */
function sides(replies, names = [], outcome) {
  const side = (/** @type {string} */ reply, /** @type {number} */ index) => {
    const won = outcome === VOTES[index][0];
    const head = h(
      "div",
      { class: "name" },
      h("h3", {}, `Reply ${"AB"[index]}`),
      names[index],
      won && badge("your choice", "good"),
    );
    return h(
      "article",
      { class: won && "won" },
      head,
      h("p", { class: "said" }, reply || h("em", {}, "It said nothing.")),
    );
  };
  return h("div", { class: "sides" }, replies.map(side));
}

/** @type {(battle: api.Battle) => Node} */
function revealed({ left, right, outcome, left_out }) {
  const names = [left, right].map((side) => linkTo("submissions", side?.submission_id ?? ""));
  const next = `The conversation goes on from reply ${outcome === "right" ? "B" : "A"}. `;
  return stack(
    sides([left?.reply ?? "", right?.reply ?? ""], names, outcome),
    left_out && notice("warn", `Your vote is kept, but not rated: ${left_out}`),
    muted(!left_out && "Your vote is counted. ", next, link("?board=human", "See the leaderboard")),
  );
}
