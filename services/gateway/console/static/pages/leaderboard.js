import { ApiError, allPages, call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { downloadCsv } from "../lib/downloads.js";
import * as format from "../lib/format.js";
import { button, card, emptyState, heading, later, link, muted } from "../parts/basics.js";
import { Errors } from "../parts/errors.js";
import { field, form, input, select } from "../parts/form.js";
import { live } from "../parts/live.js";
import { ORDERS, offerBoards, standingsTable, tradeOffs, whoJudged } from "../parts/standings.js";
import { verdictCard } from "../parts/verdict.js";

const PAGE_SIZE = 50;
const TYPING_PAUSE_MS = 200;
const SIZES = [0.5, 2, 8, 30];

/** @type {(query: URLSearchParams) => keyof ORDERS} */
const orderIn = (query) =>
  /** @type {keyof ORDERS} */ (Object.keys(ORDERS).find((it) => it === query.get("sort")) ?? "");

/**
 * Every row has the same columns, which are those of `gauntlet leaderboard --export`.
 * @type {(row: api.Standing, judge: string, control: string | null) => Record<string, unknown>}
 */
function exported({ latency_profile, quantization_report, safety, ...row }, judge, control) {
  return { ...row, failure: row.failure?.cause, judge, control };
}

/** @type {(query: URLSearchParams) => api.Given<api.GetLeaderboardRequest>} */
const requestFrom = (query) => ({
  board: query.get("board") ?? "",
  control: /** @type {api.RatingControl} */ (query.get("control") || "unspecified"),
  order: /** @type {api.StandingOrder} */ (orderIn(query) || "unspecified"),
  ascending: query.has("ascending"),
  filter: {
    search: query.get("search") ?? "",
    live: query.get("show") === "live",
    max_parameters: Math.round(Number(query.get("size")) * 1e9) || null,
  },
});

/** @type {import("../main.js").Page} */
export default async function leaderboard({ query }) {
  const errors = new Errors();
  const skipped = () => (Math.max(Math.floor(Number(query.get("page"))) || 1, 1) - 1) * PAGE_SIZE;
  const boards = select("board", []);

  /** @type {(changes: Record<string, string>) => Promise<void>} */
  const go = (changes) => {
    for (const [name, value] of Object.entries({ page: "", ...changes })) {
      if (value) query.set(name, value);
      else query.delete(name);
    }
    showControl();
    history.replaceState(null, "", query.size ? `?${query}` : location.pathname);
    showOrder();
    Promise.allSettled([plot.then((it) => it.refresh())]);
    if ("board" in changes || "baseline" in changes) verdict.refresh();
    return view.refresh();
  };

  // The query is part of the data, so that a new sort order redraws the table even if the rows are the same.
  const read = () =>
    Promise.all([
      call("RankingService/GetLeaderboard", { ...requestFrom(query), page_size: PAGE_SIZE, skip: skipped() }),
      query.toString(),
    ]);
  const readLive = () => {
    const request = requestFrom(query);
    return call("RankingService/GetLeaderboard", {
      ...request,
      page_size: 1000,
      filter: { ...request.filter, live: true },
    });
  };

  /** @type {(board: api.Leaderboard) => Node} */
  const pager = ({ total_size, standings }) => {
    const [skip, page] = [skipped(), skipped() / PAGE_SIZE + 1];
    const turn = (/** @type {number} */ to) => () => go({ page: String(to) }).then(() => view.element.scrollIntoView());
    return h(
      "div",
      { class: "actions pager" },
      muted(`${format.whole(skip + 1)} to ${format.whole(skip + standings.length)} of ${format.whole(total_size)}`),
      total_size > PAGE_SIZE && [
        button("Previous", turn(page - 1), { disabled: page === 1 }),
        button("Next", turn(page + 1), { disabled: skip + standings.length >= total_size }),
      ],
    );
  };

  /** @type {(data: Awaited<ReturnType<typeof read>>) => import("../lib/dom.js").Content} */
  const draw = ([board]) => {
    offerBoards(boards, board);
    if (!board.standings.length && board.total_size) {
      const first = button("Go to the first page", () => go({}));
      return emptyState(
        "This page is past the end",
        `The board has ${format.counted(board.total_size, "row")}.`,
        first,
      );
    }
    if (!board.standings.length) {
      const isNarrowed = ["search", "show", "size"].some((name) => query.has(name));
      const submit = link("/submit", "Submit a model", { class: "button primary" });
      return isNarrowed
        ? emptyState("No submission matches", "Try a shorter search or fewer filters.", link("", "Show them all"))
        : emptyState("No models yet", "Each one is validated, quantized, deployed, and ranked here.", submit);
    }
    const [order, ascending] = [orderIn(query), query.has("ascending")];
    const sort = (/** @type {string} */ by) => go({ sort: by, ascending: by === order && !ascending ? "1" : "" });
    const rows = standingsTable(board.standings, { order, ascending, sort });
    return [whoJudged(board), card("Standings", rows, pager(board))];
  };

  const exportAll = async () => {
    // The search is debounced, so the URL may still lack its last letters.
    const asked = new URLSearchParams({ ...Object.fromEntries(query), search: search.value });
    const pages = await allPages("RankingService/GetLeaderboard", requestFrom(asked));
    if (!pages[0].total_size) throw new ApiError(0, "There are no rows to export.");
    downloadCsv(
      "leaderboard.csv",
      pages.flatMap((page) => page.standings.map((row) => exported(row, page.board, asked.get("control")))),
    );
  };

  /** @type {(name: string, options: [string, string][]) => HTMLSelectElement} */
  const choice = (name, options) => select(name, options, query.get(name));
  const controls = choice("control", Object.entries({ "": "Nothing", length: "Length", style: "Length and style" }));
  const showControl = () => {
    controls.disabled = query.get("board") === "combined";
    if (!controls.disabled) return;
    query.delete("control");
    controls.value = "";
  };
  showControl();
  const sorts = select("sort", Object.entries(ORDERS));
  // Ascending order gets its own option, so that choosing the plain one fires a change and restores descending.
  const lowestFirst = new Option("", "ascending");
  const showOrder = () => {
    lowestFirst.text = `${ORDERS[orderIn(query)]}, lowest first`;
    if (query.has("ascending")) sorts.add(lowestFirst);
    else lowestFirst.remove();
    sorts.value = query.has("ascending") ? lowestFirst.value : orderIn(query);
  };
  showOrder();
  const search = input("search", query.get("search"), { type: "search", placeholder: "Any name" });
  let typing = 0;
  const oninput = (/** @type {{ target: HTMLInputElement | HTMLSelectElement }} */ { target }) => {
    if (target === sorts) return lowestFirst.selected || go({ sort: sorts.value, ascending: "" });
    const apply = () => go({ [target.name]: target.value });
    if (target !== search) return apply();
    clearTimeout(typing);
    typing = setTimeout(apply, TYPING_PAUSE_MS);
  };
  const sizes = SIZES.map((size) => /** @type {[string, string]} */ ([`${size}`, `Up to ${format.count(size * 1e9)}`]));
  const filters = form(
    () => {},
    { class: "filters", role: "search", oninput },
    field("Search", search),
    field("Judged by", boards),
    field(
      "Show",
      select("show", Object.entries({ "": "All", live: "Only live" }), requestFrom(query).filter?.live ? "live" : ""),
    ),
    field("Parameters", choice("size", [["", "Any"], ...sizes])),
    field("Adjust for", controls),
    field("Sort by", sorts),
  );

  const view = await live(read, draw);
  // The table matters most, so the verdict and the plot are requested after it.
  const verdict = verdictCard(query, (baseline) => go({ baseline, page: query.get("page") ?? "" }));
  const plot = live(readLive, ({ standings }) => standings.length > 0 && tradeOffs(standings));
  const actions = button("Export CSV", () => errors.attempt(exportAll));
  const below = "Which model should serve your users, and at what cost.";
  return [
    heading("Leaderboard", { below, actions }),
    errors.element,
    verdict.element,
    filters,
    view.element,
    later(plot.then((it) => it.element)),
  ];
}
