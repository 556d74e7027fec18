// Tables, and the interval bars in them.

import { h, svg } from "../lib/dom.js";

/** @import { Content } from "../lib/dom.js" */

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => Content} cell
 * @property {"number" | "wide" | "prose"} [kind]
 * @property {Content} [head] In place of the title
 * @property {"ascending" | "descending" | false} [sorted]
 */

/**
 * At phone width each row becomes a block, in which every cell carries its column's title.
 * @template Row
 * @param {string} label
 * @param {Row[]} rows
 * @param {Column<Row>[]} columns
 * @returns {HTMLElement}
 */
export function table(label, rows, columns) {
  const heads = columns.map(({ title, head, kind, sorted }) =>
    h("th", { scope: "col", class: kind, "aria-sort": sorted }, head ?? title),
  );
  const cells = (/** @type {Row} */ row) =>
    columns.map(({ title, cell, kind }) => h("td", { class: kind, "data-title": title }, cell(row)));
  const body = rows.map((row) => h("tr", {}, cells(row)));
  return h(
    "div",
    { class: "table", tabindex: 0, role: "group", "aria-label": label },
    h("table", {}, h("thead", {}, h("tr", {}, heads)), h("tbody", {}, body)),
  );
}

/** @type {(main: string, note: string | false | null | undefined) => Content} */
export const noted = (main, note) => [main, note && h("small", {}, note)];

/**
 * Returns what draws a figure within its interval, on one scale for all `values`. The figures must also stand as text.
 * @param {(number | null)[]} values
 * @param {number} mark Where a line is drawn, such as the baseline
 * @returns {(lower: number | null, middle: number | null, upper: number | null, isFaint?: boolean) => Content}
 */
export function intervalBars(values, mark) {
  const known = [mark, ...values.filter((value) => value !== null)];
  const [least, most] = [Math.min(...known), Math.max(...known)];
  const at = (/** @type {number} */ value) =>
    `${4 + 92 * Math.min(Math.max((value - least) / (most - least || 1), 0), 1)}%`;
  return (lower, middle, upper, isFaint) =>
    middle !== null &&
    svg(
      "svg",
      { class: `interval ${isFaint ? "faint" : ""}`, "aria-hidden": "true" },
      svg("line", { class: "mark", x1: at(mark), x2: at(mark), y1: 0, y2: "100%" }),
      svg("line", { class: "range", x1: at(lower ?? middle), x2: at(upper ?? middle), y1: "50%", y2: "50%" }),
      svg("circle", { cx: at(middle), cy: "50%", r: 4 }),
    );
}
