// One battle in full: its conversation, both replies, and how it ended.

import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, card, facts, fold, linkTo, muted, notice } from "./basics.js";
import { candidatesTable } from "./candidates.js";

/** @import { Content } from "../lib/dom.js" */

/** @type {(outcome: api.Outcome, side: "left" | "right") => HTMLElement} */
export function resultOf(outcome, side) {
  if (outcome !== "left" && outcome !== "right") return badge(outcome);
  return outcome === side ? badge("won", "good") : badge("lost", "bad");
}

/** @type {(battle: api.Battle) => string | false} */
export const whyNoText = ({ erased, withheld }) =>
  erased ? "An admin has erased its text." : withheld && "Its text is for admins and the developers of its sides.";

/** @type {(voter: api.Voter | null) => string} */
const voterName = (voter) => [voter?.user, voter?.key_name].filter(Boolean).join(" through ") || "a person";

/** @type {(battle: api.Battle) => Content} */
function conversation({ chat, last_turn }) {
  /** @type {(turn: api.Turn) => Node} */
  const bubble = ({ sender, message }) => {
    const isBot = sender === (chat?.bot_name || "Bot");
    return h("div", { class: `turn ${isBot ? "bot" : "user"}` }, h("p", {}, h("small", {}, sender), message));
  };
  if (!chat) {
    return (
      last_turn && [muted("Only the last message was kept."), h("div", { class: "transcript" }, bubble(last_turn))]
    );
  }
  const said = (/** @type {string} */ text) => text && h("p", { class: "said" }, text);
  return [
    (chat.memory || chat.prompt) &&
      facts([
        ["Persona", said(chat.memory)],
        ["Opening scene", said(chat.prompt)],
      ]),
    h("div", { class: "transcript" }, chat.chat_history.map(bubble)),
  ];
}

/** @type {(battle: api.Battle, side: "left" | "right", place: number) => Content} */
function replyOf(battle, side, place) {
  if (!battle[side]) return null;
  const { submission_id, reply, score, error, candidates, finish_reason } = battle[side];
  return h(
    "article",
    { class: battle.outcome === side && "won" },
    h(
      "div",
      { class: "name" },
      h("h3", {}, linkTo("submissions", submission_id)),
      resultOf(battle.outcome, side),
      finish_reason === "length" && badge("cut off", "warn"),
      score !== null && h("small", {}, `Judge's score ${format.score(score)}`),
    ),
    error
      ? notice("bad", h("strong", {}, "It gave no reply: "), error)
      : !whyNoText(battle) && h("p", { class: "said" }, reply || h("em", {}, "It said nothing.")),
    candidates.length > 0 &&
      fold(`candidates-${place}-${side}`, format.counted(candidates.length, "candidate"), candidatesTable(candidates)),
  );
}

/** @type {(battle: api.Battle, place: number) => HTMLElement} */
export function battleCard(battle, place) {
  const { left, right, judge, time, left_out, feedback, voter, name } = battle;
  const missing = whyNoText(battle);
  return card(
    `${left?.submission_id} against ${right?.submission_id}`,
    muted(`Judged by ${judge || voterName(voter)} · ${format.time(time)}`, name && [" · for ", linkTo("names", name)]),
    missing ? notice("info", missing) : conversation(battle),
    h("div", { class: "sides" }, replyOf(battle, "left", place), replyOf(battle, "right", place)),
    left_out && notice("warn", `It is kept, but not rated: ${left_out}`),
    feedback && h("div", { class: "quotes" }, h("blockquote", {}, h("small", {}, "The voter wrote"), feedback)),
  );
}
