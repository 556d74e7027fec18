// Exports people's votes as TRL's trainers read them, in the rows of `gauntlet export-votes --trl`.

import { allPages } from "../lib/api.js";
import { downloadLines } from "../lib/downloads.js";

/** @type {(battle: api.Battle) => { role: string, content: string }[]} */
function messages({ chat, last_turn }) {
  const system = [chat?.memory, chat?.prompt].filter(Boolean).join("\n\n");
  const turns = (chat?.chat_history ?? (last_turn ? [last_turn] : [])).map(({ sender, message }) => ({
    role: sender === (chat?.bot_name || "Bot") ? "assistant" : "user",
    content: message,
  }));
  return system ? [{ role: "system", content: system }, ...turns] : turns;
}

/** @type {(battle: api.Battle) => object[]} */
function preference(battle) {
  const { left, right, outcome, left_out } = battle;
  const [chosen, rejected] = outcome === "left" ? [left, right] : outcome === "right" ? [right, left] : [];
  if (!chosen || !rejected || left_out || chosen.error || rejected.error || chosen.reply === rejected.reply) return [];
  const row = {
    prompt: messages(battle),
    chosen: [{ role: "assistant", content: chosen.reply }],
    rejected: [{ role: "assistant", content: rejected.reply }],
    chosen_model: chosen.submission_id,
    rejected_model: rejected.submission_id,
  };
  return [row];
}

/** @returns {Promise<{ rows: number, withoutText: number }>} */
export async function exportPreferences() {
  const pages = await allPages("RankingService/ListBattles", { board: "human", with_details: true });
  const battles = pages.flatMap((page) => page.battles);
  const withText = battles.filter((it) => !it.withheld && !it.erased);
  const rows = withText.flatMap(preference);
  if (rows.length) downloadLines("votes.jsonl", rows);
  return { rows: rows.length, withoutText: battles.length - withText.length };
}
