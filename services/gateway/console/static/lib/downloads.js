// Downloads rows as CSV or as JSON Lines.

import { h } from "./dom.js";

/** Without it, Excel reads the file in the system's own encoding. */
const BYTE_ORDER_MARK = "\ufeff";

/**
 * Escapes a spreadsheet formula, as `gauntlet leaderboard --export` does.
 * @type {(value: unknown) => string}
 */
function cell(value) {
  if (typeof value !== "string") return String(value ?? "");
  return `"${/^\s*[=+\-@＝＋－＠]/.test(value) ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

/**
 * Every row has the same fields, and none of them holds a list or a message.
 * @type {(name: string, rows: Record<string, unknown>[]) => void}
 */
export function downloadCsv(name, rows) {
  const fields = Object.keys(rows[0] ?? {});
  const lines = [fields, ...rows.map((row) => fields.map((field) => row[field]))];
  const text = lines.map((line) => `${line.map(cell).join()}\n`).join("");
  download(name, new Blob([BYTE_ORDER_MARK, text], { type: "text/csv" }));
}

/** @type {(name: string, rows: object[]) => void} */
export const downloadLines = (name, rows) => download(name, new Blob(rows.map((row) => `${JSON.stringify(row)}\n`)));

/** @type {(name: string, file: Blob) => void} */
function download(name, file) {
  const href = URL.createObjectURL(file);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
