// What battles have shown of one submission.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, button, fold, later, link, linkTo, muted, stack } from "./basics.js";
import { chart } from "./chart.js";

/** @import { Content } from "../lib/dom.js" */

const SETTLED_BATTLES = 30;

/** @type {(id: string, battles: number) => Content} */
export function ratingHistory(id, battles) {
  if (!battles) return muted("It has no rated battle yet. ", link("/arena", "Vote in the arena"));
  const draw = (/** @type {api.RatingHistory} */ { board, ratings }) => {
    // The first intervals are too wide to share an axis with later ones.
    const settled = ratings.filter((it) => it.num_battles >= SETTLED_BATTLES);
    const points = (settled.length > 1 ? settled : ratings).map(({ num_battles, rating, lower, upper, time }) => ({
      x: num_battles,
      y: rating,
      low: lower,
      high: upper,
      hint: `${format.time(time)}: ${format.rating(rating)}, from ${format.rating(lower)} to ${format.rating(upper)}`,
    }));
    const name = `Judged by ${board === "human" ? "people" : board}, with 95% intervals${settled.length > 1 ? "" : `. Trust none under ${SETTLED_BATTLES} battles`}`;
    return chart({
      label: `Rating against battles. It is now ${format.rating(ratings.at(-1)?.rating)}`,
      x: { title: "Battles", fromZero: true, write: (count) => (Number.isInteger(count) ? format.count(count) : "") },
      y: { title: "Rating", write: format.rating },
      series: [{ name, look: "first", joined: true, points }],
    });
  };
  return later(call("RankingService/GetRatingHistory", { submission_id: id }).then(draw));
}

/** @type {(id: string, battle: api.Battle) => Node} */
function remark(id, { id: battleId, left, right, outcome, feedback, last_turn, time }) {
  const [side, own, rival] = left?.submission_id === id ? ["left", left, right] : ["right", right, left];
  const isDecided = outcome === "left" || outcome === "right";
  const result = !isDecided ? badge(outcome) : outcome === side ? badge("won", "good") : badge("lost", "bad");
  const rivalId = rival?.submission_id ?? "";
  return h(
    "li",
    {},
    muted(result, " against ", linkTo("submissions", rivalId), ` · ${format.time(time)}`),
    h("blockquote", {}, feedback),
    fold(
      `battle-${battleId}`,
      "The replies",
      [
        ["Message", last_turn?.message],
        [id, own?.reply],
        [rivalId, rival?.reply],
      ].map(([who, text]) => h("p", { class: "said" }, h("strong", {}, `${who}: `), text)),
    ),
  );
}

/** @type {(id: string, page_token?: string) => HTMLElement} */
export function feedback(id, page_token = "") {
  const draw = (/** @type {api.ListBattlesResponse} */ { battles, next_page_token }) => {
    if (!battles.length && !page_token) return muted("No voter has written about it yet.");
    const more = button("Show later ones", () => more.replaceWith(feedback(id, next_page_token)));
    const remarks = battles.map((battle) => remark(id, battle));
    return stack(h("ul", { class: "quotes" }, remarks), next_page_token && more);
  };
  const request = { submission_id: id, board: "human", with_feedback: true, page_size: 10, page_token };
  return later(call("RankingService/ListBattles", request).then(draw));
}
