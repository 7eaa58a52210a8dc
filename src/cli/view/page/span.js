// The panel of a span of time, or of the whole run: what `report` says of it, and its flame graph.

import { button, byId, faint, link, make, row } from "./dom.js";
import { flameGraph } from "./flame.js";
import { counted, duration } from "./format.js";
import { Pane, ask } from "./server.js";
import { SORT_KEYS, choose, state } from "./state.js";
import { around } from "./timeline.js";

/** @import { Table } from "./server.js" */

const FIRST_ROWS = 200;

const [heading, table, flame] = ["heading", "table", "flame"].map((id) => new Pane(byId(id)));
let rows = FIRST_ROWS;

/** @param {Table} answer */
function headingOf({ heading: text, totals, has_caveats }) {
  const { span } = state;
  const open = byId("heading").querySelector("details")?.open || has_caveats;
  const buttons = span && row([
    faint(`A span of ${duration(span[1] - span[0])}`),
    button("Zoom", () => choose({ window: around(...span) }), "F"),
    button("Back to the whole run", () => choose({ span: null, focus: 0 }), "Esc"),
  ]);
  return [buttons, make("details", { open }, [make("summary", {}, [totals]), make("pre", {}, [text])])];
}

/** @param {Table} answer */
function tableOf({ columns, rows: functions, more_rows }) {
  const head = columns.map((column) => {
    const sort = SORT_KEYS[column];
    const ariaSort = sort === state.sort ? (sort === "name" ? "ascending" : "descending") : null;
    return make("th", { ariaSort }, [sort ? link(column, () => choose({ sort }), "Sort by this") : column]);
  });
  const body = functions.map(({ cells, name }) => make("tr", {}, cells.map((cell, index) => {
    const isLink = name !== null && index === cells.length - 1;
    return make("td", {}, [isLink ? link(cell, () => choose({ name, tab: "function" }), name) : cell]);
  })));
  const showMore = () => {
    rows *= 10;
    refreshSpan();
  };
  if (body.length === 0) return [make("p", { className: "faint" }, ["No function ran here."])];
  return [
    make("table", {}, [make("thead", {}, [make("tr", {}, head)]), make("tbody", {}, body)]),
    more_rows > 0 && row([faint(`and ${counted(more_rows, "more function")}`), button("Show more", showMore)]),
  ];
}

export function refreshSpan() {
  const { span, sort, weight, focus } = state;
  byId("span-tab").textContent = span ? `Span of ${duration(span[1] - span[0])}` : "Whole run";
  if (state.tab !== "span") return [table, flame].forEach((pane) => pane.rest());
  const time = span ? { from: span[0], to: span[1] } : {};
  // The flame graph comes of the same decode, so it is asked for once the table is there.
  const showFlame = () => flame.show([span, weight, focus], "Laying out the stacks", async (signal) =>
    flameGraph(await ask("flame", { ...time, weight, focus }, signal)));
  table.show([span, sort, rows], "Decoding", async (signal) => {
    if (heading.subject !== String(span)) [heading, flame].forEach((pane) => pane.put([]));
    const answer = await ask("table", { ...time, sort, rows }, signal);
    if (heading.subject !== String(span)) heading.put(headingOf(answer));
    heading.subject = String(span);
    showFlame();
    return tableOf(answer);
  });
  if (heading.subject === String(span)) showFlame();
}
