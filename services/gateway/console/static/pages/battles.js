import { call } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { battlesPath, emptyState, heading, later, link, notice, stack } from "../parts/basics.js";
import { battleCard } from "../parts/battle-card.js";
import { field, form, select } from "../parts/form.js";
import { offerBoards } from "../parts/standings.js";

const PAGE_SIZE = 20;

/**
 * This page does not refresh itself, since each new battle would move the one that is being read.
 * @type {import("../main.js").Page}
 */
export default async function battles({ query }) {
  const [shown, { submissions }] = await Promise.all([
    call("RankingService/GetLeaderboard", { board: query.get("board") ?? "", page_size: 1 }),
    call("IntakeService/ListSubmissions", { newest_first: true, brief: true, page_size: 200 }),
  ]);
  const ids = new Set([
    ...submissions.map((it) => it.id),
    ...["submission", "opponent"].flatMap((name) => query.get(name) || []),
  ]);
  const options = [...ids].map((id) => /** @type {[string, string]} */ ([id, id]));
  const choice = (/** @type {string} */ name) => select(name, [["", "Any"], ...options], query.get(name));
  const [board, submission, opponent] = [select("board", []), choice("submission"), choice("opponent")];
  const lost = select("lost", Object.entries({ "": "All", 1: "Only those it lost" }), query.has("lost") ? "1" : "");
  const voters = Object.fromEntries(["key_name", "user"].map((name) => [name, query.get(name) ?? ""]));
  const result = stack();
  // The combined board has no battles of its own.
  offerBoards(board, { ...shown, boards: shown.boards.filter((name) => name !== "combined") });

  /** @type {(page_token: string) => void} */
  const show = (page_token) => {
    // These two filters are relative to a submission, so they need one to be selected.
    for (const it of [opponent, lost]) {
      it.disabled = !submission.value;
      if (it.disabled) it.value = "";
    }
    const chosen = Object.fromEntries([board, submission, opponent, lost].map((it) => [it.name, it.value]));
    const filters = { ...chosen, ...voters };
    history.replaceState(null, "", `/console${battlesPath({ ...filters, page: page_token })}`);
    const request = {
      board: board.value,
      submission_id: submission.value,
      opponent_id: opponent.value,
      lost: !!lost.value,
      ...voters,
      with_details: true,
      newest_first: true,
      page_size: PAGE_SIZE,
      page_token,
    };
    const page = call("RankingService/ListBattles", request);
    fill(result, later(page.then((it) => listing(it, filters, !page_token))));
  };

  show(query.get("page") ?? "");
  const onchange = () => show("");
  return [
    heading("Battles", { below: "What each side said, and who won. The latest come first." }),
    form(
      onchange,
      { class: "filters even", onchange },
      field("Judged by", board),
      field("Submission", submission),
      field("Against", opponent),
      field("Show", lost),
    ),
    (voters.key_name || voters.user) &&
      notice(
        "info",
        `Only the votes by ${[voters.user, voters.key_name].filter(Boolean).join(" through ")}. `,
        link(battlesPath({ board: "human" }), "Show everyone's"),
      ),
    result,
  ];
}

/** @type {(page: api.ListBattlesResponse, filters: Record<string, string>, isFirst: boolean) => import("../lib/dom.js").Content} */
function listing({ battles, next_page_token }, filters, isFirst) {
  if (!battles.length && isFirst) {
    const all = link(battlesPath({ board: filters.board }), "Show them all");
    return filters.submission
      ? emptyState("No battle matches", "Try fewer filters, or another board.", all)
      : emptyState("No battles yet", "They appear here as they end.", link("/arena", "Vote in the arena"));
  }
  const turn = (/** @type {string} */ label, /** @type {string} */ page) =>
    link(battlesPath({ ...filters, page }), label, { class: "button" });
  return [
    battles.length ? battles.map(battleCard) : emptyState("This page is past the end", "No battle is older."),
    h("div", { class: "actions" }, !isFirst && turn("Latest", ""), next_page_token && turn("Older", next_page_token)),
  ];
}
