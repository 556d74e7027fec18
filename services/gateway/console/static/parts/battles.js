// One submission's battle record, rating history and feedback.

import { call } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { battlesPath, button, fold, later, link, linkTo, loading, messageOf, muted, notice, stack } from "./basics.js";
import { resultOf, whyNoText } from "./battle-card.js";
import { chart } from "./chart.js";
import { noted, table } from "./table.js";

/**
 * @import { Content } from "../lib/dom.js"
 * @typedef {{ board: string, name: string, standing: api.Standing | null }} Place Its standing on one board, if that could be read
 */

const SETTLED_BATTLES = 30;
const REMARKS_AT_ONCE = 10;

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
      x: { title: "Battles", fromZero: true, isWhole: true, write: format.count },
      y: { title: "Rating", isWhole: true, write: format.rating },
      series: [{ name, look: "first", joined: true, points }],
    });
  };
  return rated.map(({ board }) =>
    later(call("RankingService/GetRatingHistory", { submission_id: id, board }).then(draw)),
  );
}

/** @type {(id: string, battle: api.Battle) => Node} */
function remark(id, battle) {
  const { id: battleId, left, right, outcome, feedback, last_turn, time } = battle;
  const side = left?.submission_id === id ? "left" : "right";
  const [own, rival] = side === "left" ? [left, right] : [right, left];
  const rivalId = rival?.submission_id ?? "";
  return h(
    "li",
    {},
    muted(resultOf(outcome, side), " against ", linkTo("submissions", rivalId), ` · ${format.time(time)}`),
    h("blockquote", {}, whyNoText(battle) || feedback),
    !whyNoText(battle) &&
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

/**
 * Voters' feedback on a submission. It is redrawn in place, so that new feedback does not close what is being read.
 * @type {(id: string) => { element: HTMLElement, refresh: () => Promise<void> }}
 */
export function feedback(id) {
  const element = stack(loading());
  let [wanted, readings] = [REMARKS_AT_ONCE, 0];
  const showMore = () => {
    wanted += REMARKS_AT_ONCE;
    refresh();
  };
  const read = async () => {
    /** @type {Node[]} */
    const remarks = [];
    let page_token = "";
    do {
      const request = { submission_id: id, board: "human", with_feedback: true, page_size: wanted - remarks.length };
      /** @type {api.ListBattlesResponse} */
      const page = await call("RankingService/ListBattles", { ...request, page_token });
      remarks.push(...page.battles.map((battle) => remark(id, battle)));
      page_token = page.next_page_token;
    } while (page_token && remarks.length < wanted);
    if (!remarks.length) return muted("No voter has written about it yet.");
    return [h("ul", { class: "quotes" }, remarks), page_token && h("div", {}, button("Show later ones", showMore))];
  };
  const refresh = async () => {
    const own = ++readings;
    const content = await read().catch((error) => notice("bad", messageOf(error)));
    if (own === readings) fill(element, content);
  };
  return { element, refresh };
}
