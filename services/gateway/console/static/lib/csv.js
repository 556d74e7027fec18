// Rows as CSV in which a spreadsheet finds no formula, by the rules of `gauntlet leaderboard --export`.

import { h } from "./dom.js";

/** Without it, Excel reads the file in the system's own encoding. */
const BYTE_ORDER_MARK = "\ufeff";

/** @type {(value: unknown) => string} */
function cell(value) {
  if (typeof value !== "string") return String(value ?? "");
  return `"${/^\s*[=+\-@＝＋－＠]/.test(value) ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

/**
 * Fields that hold a list or a message are left out.
 * @type {(name: string, rows: Record<string, any>[]) => void}
 */
export function download(name, rows) {
  const fields = Object.keys(rows[0] ?? {}).filter((field) => !rows.some((row) => row[field] instanceof Object));
  const lines = [fields, ...rows.map((row) => fields.map((field) => row[field]))];
  const text = lines.map((line) => `${line.map(cell).join()}\n`).join("");
  const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, text], { type: "text/csv" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
