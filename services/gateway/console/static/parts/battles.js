// What battles have shown of one submission.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { battlesPath, button, fold, later, link, linkTo, muted, stack } from "./basics.js";
import { resultOf } from "./battle-card.js";
import { chart } from "./chart.js";
import { noted, table } from "./table.js";

/**
 * @import { Content } from "../lib/dom.js"
 * @typedef {{ board: string, name: string, standing: api.Standing | null }} Place Its standing on one board, if that could be read
 */

const SETTLED_BATTLES = 30;

/** @type {(id: string, places: Place[]) => Content} */
export function records(id, places) {
  /** @type {(place: Place) => Content} */
  const battles = ({ standing }) =>
    noted(
      format.whole(standing?.num_battles),
      standing?.win_ratio != null && `${format.percent(standing.win_ratio)} won`,
    );
  /** @type {(place: Place) => Content} */
  const links = ({ board }) =>
    h(
      "div",
      { class: "actions" },
      link(battlesPath({ board, submission: id }), "Its battles"),
      link(battlesPath({ board, submission: id, lost: "1" }), "Those it lost"),
    );
  return [
    table("Battles", places, [
      { title: "Judged by", cell: (it) => format.title(it.name) },
      { title: "Battles", kind: "number", cell: battles },
      { title: "No reply", kind: "number", cell: (it) => format.whole(it.standing?.num_failures) },
      { title: "Read", kind: "wide", cell: links },
    ]),
    places.some((it) => it.standing?.num_failures) && muted("A side that gives no reply loses its battle."),
  ];
}

/** @type {(id: string, places: Place[]) => Content} */
export function ratingHistory(id, places) {
  const rated = places.filter((it) => it.standing?.num_battles);
  if (!rated.length) return muted("It has no rated battle yet. ", link("/arena", "Vote in the arena"));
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
  return rated.map(({ board }) =>
    later(call("RankingService/GetRatingHistory", { submission_id: id, board }).then(draw)),
  );
}

/** @type {(id: string, battle: api.Battle) => Node} */
function remark(id, { id: battleId, left, right, outcome, feedback, last_turn, time }) {
  const side = left?.submission_id === id ? "left" : "right";
  const [own, rival] = side === "left" ? [left, right] : [right, left];
  const rivalId = rival?.submission_id ?? "";
  return h(
    "li",
    {},
    muted(resultOf(outcome, side), " against ", linkTo("submissions", rivalId), ` · ${format.time(time)}`),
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
