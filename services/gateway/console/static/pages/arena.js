import { call } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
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
import { personaFields } from "../parts/chat-settings.js";
import { Errors, field, form, input, messageBox } from "../parts/form.js";

/**
 * @import { Content } from "../lib/dom.js"
 * @import { Turn } from "../parts/chat-settings.js"
 */

/**
 * Each has its place, from 1, as its key.
 * @type {[api.Outcome, string][]}
 */
const VOTES = [
  ["left", "A is better"],
  ["right", "B is better"],
  ["tie", "Tie"],
  ["both_bad", "Both are bad"],
];

/** @type {import("../main.js").Page} */
export default async function arena() {
  const top = heading("Arena", { below: "Two live models answer you. You learn which they are after you vote." });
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
  const transcript = h("div", { class: "transcript" });
  const stage = h("div", {
    class: "stack",
    tabindex: -1,
    role: "group",
    "aria-label": "The battle",
    "aria-live": "polite",
  });
  /** @type {Turn[]} */
  let turns = [];
  /** @type {((outcome: api.Outcome) => unknown) | null} */
  let vote = null;

  /** @type {(history: Turn[], content: Content) => void} */
  const show = (history, content) => {
    const bubble = (/** @type {Turn} */ { isBot, message }) =>
      h("div", { class: `turn ${isBot ? "bot" : "user"}` }, h("p", {}, message));
    fill(transcript, history.map(bubble));
    fill(stage, content);
  };

  const begin = () => {
    [turns, vote] = [[], null];
    const advice = [
      "Ask what you would really ask. Vote with the keys 1 to 4. ",
      "A model's name in a reply is shown as [name], and a model that fails to reply loses with no vote.",
    ];
    show([], emptyState("Begin a conversation", advice));
    box.focus();
  };

  /** @type {(history: Turn[], battle: api.BlindBattle) => void} */
  const offer = (history, { id, left_reply, right_reply }) => {
    const remark = input("feedback", "", { spellcheck: "true" });
    const cast = async (/** @type {api.Outcome} */ outcome) => {
      const ended = await call("RankingService/CastVote", { battle_id: id, outcome, feedback: remark.value.trim() });
      [turns, vote] = [[...history, { isBot: true, message: outcome === "right" ? right_reply : left_reply }], null];
      show(history, revealed(ended));
      box.focus();
    };
    vote = (outcome) => errors.attempt(() => cast(outcome));
    const buttons = VOTES.map(([outcome, label], index) =>
      button([h("kbd", { "aria-hidden": "true" }, index + 1), label], () => vote?.(outcome), {
        "aria-keyshortcuts": index + 1,
      }),
    );
    show(history, [
      sides([left_reply, right_reply]),
      field("Why? (optional)", remark),
      h("div", { class: "votes" }, buttons),
    ]);
    if (!box.value) stage.focus();
  };

  const send = async () => {
    const message = box.value.trim();
    if (!message) return;
    const history = [...turns, { isBot: false, message }];
    [vote, box.value] = [null, ""];
    show(history, h("div", { class: "sides" }, loading(), loading()));
    try {
      offer(history, await call("RankingService/CreateBattle", { conversation: persona.read(history) }));
    } catch (error) {
      box.value ||= message;
      show(turns, null);
      throw error;
    }
  };

  document.addEventListener("keydown", (event) => {
    const isTyping = event.target instanceof HTMLInputElement || event.target instanceof HTMLTextAreaElement;
    const choice = VOTES[Number(event.key) - 1];
    if (!vote || isTyping || event.ctrlKey || event.altKey || event.metaKey) return;
    if (choice) {
      event.preventDefault();
      vote(choice[0]);
    } else if (/^\S$/u.test(event.key)) {
      // Someone who is writing must not vote with their next digit.
      stage.querySelector("input")?.focus();
    }
  });

  begin();
  const buttons = [h("button", { class: "primary" }, "Send"), button("New conversation", begin, { class: "quiet" })];
  const composer = form(() => errors.attempt(send), { class: "stack" }, box, h("div", { class: "actions" }, buttons));
  return [
    top,
    card(
      "Conversation",
      transcript,
      stage,
      errors.element,
      composer,
      fold("persona", "Give the bot a persona", persona.element),
    ),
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
