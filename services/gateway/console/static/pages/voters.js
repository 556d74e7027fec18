import { call } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { badge, battlesPath, button, card, emptyState, heading, link, muted, notice } from "../parts/basics.js";
import { Errors } from "../parts/errors.js";
import { field, form, input } from "../parts/form.js";
import { live } from "../parts/live.js";
import { noted, table } from "../parts/table.js";

/**
 * @import { Content } from "../lib/dom.js"
 * @typedef {{ key_name: string, user: string }} Voters An empty field stands for any
 */

const PAGE_SIZE = 50;

/** @type {(voters: Voters) => string} */
function described({ key_name, user }) {
  if (!user) return `every user of the key ${key_name}`;
  return `the user ${user} of ${key_name ? `the key ${key_name}` : "any key"}`;
}

/** @type {import("../main.js").Page} */
export default async function votersPage({ query }) {
  const [errors, outcome] = [new Errors(), h("div", { role: "status" })];
  const shown = { key_name: query.get("key_name") ?? "", user: query.get("user") ?? "" };

  /** @type {(label: string, question: string, done: string, act: () => Promise<api.VoterChange>) => Node} */
  const action = (label, question, done, act) => {
    const run = async () => {
      if (!confirm(question)) return;
      const { num_battles } = await act();
      fill(outcome, notice("info", `${done}: ${format.counted(num_battles, "battle")}.`));
      await view.refresh();
    };
    return button(label, () => errors.attempt(run), { class: label.startsWith("Erase") && "danger" });
  };

  /** @type {(voters: Voters, states: boolean[]) => Node} */
  const actions = ({ key_name, user }, states) => {
    const [voters, who] = [{ key_name, user }, described({ key_name, user })];
    const change = (/** @type {boolean} */ restore) => () => call("VoterService/VoidVotes", { ...voters, restore });
    return h(
      "div",
      { class: "actions" },
      link(battlesPath({ board: "human", ...voters }), "Battles", { class: "button" }),
      states.includes(false) && action("Void", `Void the past and future votes of ${who}?`, "Voided", change(false)),
      states.includes(true) && action("Restore", `Count the votes of ${who} again?`, "Restored", change(true)),
      action("Erase", `Erase the conversations of ${who}? This cannot be undone.`, "Erased", () =>
        call("VoterService/EraseConversations", voters),
      ),
    );
  };

  /** @type {(page: api.ListVotersResponse) => Content} */
  const draw = ({ voters, next_page_token }) => {
    const isNarrowed = shown.key_name || shown.user;
    const together =
      isNarrowed && card("All who match", muted(`This is ${described(shown)}.`), actions(shown, [false, true]));
    if (!voters.length) return [emptyState("No voter", "A vote has one if it came with a key or a user."), together];
    const next = `/voters?${new URLSearchParams({ ...shown, page: next_page_token })}`;
    const rows = table("Voters", voters, [
      { title: "Key", cell: (it) => [it.key_name || format.DASH, " ", it.voided && badge("voided", "bad")] },
      { title: "User", kind: "wide", cell: (it) => it.user || format.DASH },
      {
        title: "Votes",
        kind: "number",
        cell: (it) => noted(format.whole(it.num_votes), it.num_own > 0 && `${it.num_own} on their own entries`),
      },
      { title: "Last vote", cell: (it) => format.time(it.last_vote_time) },
      { title: "Change", kind: "prose", cell: (it) => actions(it, [it.voided]) },
    ]);
    return [card("Busiest first", rows, next_page_token && h("div", {}, link(next, "Next page"))), together];
  };

  const request = { ...shown, page_size: PAGE_SIZE, page_token: query.get("page") ?? "" };
  const view = await live(() => call("VoterService/ListVoters", request), draw);
  const [key, user] = [input("key_name", shown.key_name), input("user", shown.user)];
  const search = () => location.assign(`?${new URLSearchParams({ key_name: key.value.trim(), user: user.value })}`);
  const find = h("div", { class: "actions" }, h("button", {}, "Find"));
  return [
    heading("Voters", { below: "All the votes of one voter count as one." }),
    form(search, { class: "filters even", role: "search" }, field("Key name", key), field("User", user), find),
    errors.element,
    outcome,
    view.element,
  ];
}
