// The panel of one call, and the ways to go to a call.

import { barCell, button, byId, faint, fill, link, make, row } from "./dom.js";
import { count, counted, lengthOf } from "./format.js";
import { Pane, ask, status } from "./server.js";
import { choose, state } from "./state.js";
import { around, bringIntoSight, currentWindow } from "./timeline.js";

/** @import { Call, CallId, Code, Frame, Sought, Source } from "./server.js" */

/** More rows than this that did not run, one after the other, are folded. */
const MAX_COLD_ROWS = 24;
/** A call that is stepped to keeps the window, if it takes at least this share of it. */
const LEAST_SHARE = 0.02;

const [facts, code, notice] = ["facts", "code", "notice"].map((id) => new Pane(byId(id)));

/**
 * Selects the call that `find` gives, and brings it into sight.
 * @param {(signal: AbortSignal) => Promise<CallId | null>} find
 * @param {{mustZoom?: boolean, tab?: string}} how
 */
function goTo(find, { mustZoom = true, tab = state.tab === "function" ? "function" : "call" } = {}) {
  notice.put([]);
  notice.show(null, "Looking for the call", async (signal) => {
    const id = await find(signal);
    if (id === null) return [];
    const { from, to } = await ask("call", id, signal);
    const [start, end] = currentWindow();
    const isInSight = !mustZoom && start <= from && to <= end && to - from >= LEAST_SHARE * (end - start);
    const others = (/** @type {number[]} */ tracks) => tracks.filter((track) => track !== id.track);
    const window = isInSight ? state.window : around(from, to);
    choose({ call: id, window, tab, opened: [...others(state.opened), id.track], closed: others(state.closed) });
    bringIntoSight(id);
    return [];
  });
}

/** @param {Sought} call @param {string} [tab] */
export const goToCall = (call, tab) => goTo((signal) => ask("find", call, signal), { tab });

export const zoomToCall = () => goTo(async () => state.call);

/** From the selected call if that is one of the function, and otherwise from the edge of the window. @param {boolean} isForward */
export function step(isForward) {
  goTo(async (signal) => {
    const selected = state.call && (await ask("call", state.call, signal)).stack[0].function.name;
    const name = state.tab === "function" ? state.name : selected;
    const from = selected === name ? state.call : { start: currentWindow()[isForward ? 0 : 1] };
    return name ? ask("step", { name, is_forward: isForward, ...from }, signal) : null;
  }, { mustZoom: false });
}

export async function selectTimeOfCall() {
  const call = state.call && await ask("call", state.call).catch(() => null);
  if (!call) return;
  const { start, duration_ns } = call.stack[0].call;
  choose({ span: [start, start + duration_ns + 1], focus: 0, tab: "span" });
}

export const stepButtons = () => [button("‹ Previous", () => step(false), "P"), button("Next ›", () => step(true), "N")];

/** @param {Frame} frame */
function frameItems({ id, function: name, call }) {
  const onclick = () => {
    choose({ call: id });
    bringIntoSight(id);
  };
  const item = make("li", {}, [link(name.label, onclick, name.name), faint(lengthOf(call, status.resolution_ns))]);
  return call.marker ? [item, make("li", { className: "warning" }, [call.marker])] : [item];
}

/** @param {Call} answer */
function describe({ thread, flags, off_cpu, stack, more_frames }) {
  const [{ function: name, call }] = stack;
  const remarks = [call.opening, call.closing].filter(Boolean).join("; ");
  const entries = [
    ["duration", `${lengthOf(call, status.resolution_ns)}${remarks && ` (${remarks})`}`],
    ["off the CPU", off_cpu],
    ["instructions", `${remarks && "≥"}${count(call.instructions)}, callees included`],
    ["thread", thread],
    ["object", `${name.object}${name.space === "user" ? "" : ` (${name.space})`}`],
    ["to select it", flags],
  ];
  return [
    make("h2", { title: name.name }, [name.label]),
    row([
      button("Zoom", zoomToCall, "F"),
      ...stepButtons(),
      button("All calls", () => choose({ name: name.name, tab: "function" })),
    ]),
    make("dl", {}, entries.flatMap(([term, text]) => (text ? [make("dt", {}, [term]), make("dd", {}, [text])] : []))),
    make("h3", {}, ["Stack"]),
    make("ol", {}, stack.flatMap(frameItems)),
    more_frames > 0 && faint(`and ${counted(more_frames, "more caller")}`),
  ];
}

/** @typedef {{isCold: boolean, line: number | null, cells: () => HTMLElement[]}} CodeRow */

/** @param {string[]} columns @param {CodeRow[]} rows @param {string} noun */
function codeTable(columns, rows, noun) {
  const element = (/** @type {CodeRow} */ { isCold, line, cells }) => {
    const made = make("tr", { className: isCold ? "cold" : "" }, cells());
    if (line !== null) made.dataset.line = String(line);
    return made;
  };
  /** @type {CodeRow[][]} */
  const groups = [];
  for (const each of rows) {
    if (groups.at(-1)?.[0].isCold === each.isCold) groups.at(-1)?.push(each);
    else groups.push([each]);
  }
  const body = groups.flatMap((group) => {
    if (!group[0].isCold || group.length <= MAX_COLD_ROWS) return group.map(element);
    const unfold = link(`⋯ ${counted(group.length - 6, noun)} that did not run`, () => {
      group.slice(3, -3).forEach((each) => fold.before(element(each)));
      fold.remove();
    });
    const fold = make("tr", { className: "cold" }, [make("td", { colSpan: columns.length - 1 }), make("td", {}, [unfold])]);
    return [...group.slice(0, 3).map(element), fold, ...group.slice(-3).map(element)];
  });
  const heading = make("tr", {}, columns.map((column) => make("th", {}, [column])));
  return make("table", {}, [make("thead", {}, [heading]), make("tbody", {}, body)]);
}

/** @param {number[]} values */
const most = (values) => values.reduce((a, b) => Math.max(a, b), 1);

/** @param {Source} source */
function sourceSide({ path, problem, lines }) {
  const busiest = most(lines.map(({ instructions }) => instructions ?? 0));
  const rows = lines.map(({ number, text, instructions }) => ({
    isCold: !instructions,
    line: number,
    cells: () => [
      barCell(instructions === null ? "" : count(instructions), (instructions ?? 0) / busiest),
      make("td", { className: "faint" }, [String(number)]),
      make("td", {}, [text]),
    ],
  }));
  return make("div", { id: "source" }, [
    make("p", { className: "faint" }, [path]),
    problem && make("p", { className: "warning" }, [problem]),
    codeTable(["insns", "line", "source"], rows, "line"),
  ]);
}

/** @param {Code} answer */
function disassemblySide({ total, is_whole, instructions, source }) {
  const busiest = most(instructions.map((each) => each.count));
  const rows = instructions.map(({ address, text, count: ran, taken, line, origin }, index) => ({
    isCold: ran === 0,
    line,
    cells: () => [
      barCell(count(ran), ran / busiest),
      make("td", {}, [taken === null || ran === 0 ? "" : count(taken)]),
      make("td", { className: "faint" }, [address]),
      make("td", {}, [text, origin !== null && origin !== instructions[index - 1]?.origin && faint(`  # ${origin}`)]),
    ],
  }));
  const lack = source ? "" : " It has no source here, since its object has no debug information; build it with -g.";
  return make("div", { id: "disassembly" }, [
    make("p", { className: "faint" }, [`The function ran ${counted(total, "instruction")} of its own during ${is_whole ? "this" : "this part of the"} call.${lack}`]),
    codeTable(["count", "taken", "address", "instruction"], rows, "instruction"),
  ]);
}

/** Pointing at a line marks its instructions, and the other way round. A click brings them into sight. @param {Code} answer */
function sides(answer) {
  const both = make("div", { className: "sides" }, [answer.source && sourceSide(answer.source), disassemblySide(answer)]);
  const rowOf = (/** @type {Event} */ { target }) => /** @type {Element} */ (target).closest("tr");
  const linked = (/** @type {Event} */ event) => [...both.querySelectorAll(`tr[data-line="${rowOf(event)?.dataset.line}"]`)];
  both.addEventListener("pointerover", (event) => {
    both.querySelectorAll(".linked").forEach((each) => each.classList.remove("linked"));
    linked(event).forEach((each) => each.classList.add("linked"));
  });
  both.addEventListener("click", (event) =>
    linked(event).find((each) => each.parentNode !== rowOf(event)?.parentNode)?.scrollIntoView({ block: "center", inline: "start" }));
  return [both];
}

export function refreshCall() {
  const { call } = state;
  if (state.tab !== "call") return [facts, code].forEach((pane) => pane.rest());
  if (call === null) {
    code.put([]);
    return facts.put([make("p", { className: "faint" }, ["Click on a call in the timeline, for its stack, its source and its instructions."])]);
  }
  facts.show(call, "Decoding the call", async (signal) => describe(await ask("call", call, signal)));
  code.show(call, "Counting its instructions", async (signal) => sides(await ask("code", call, signal)));
}

// The notice is in sight only while it says something, and a click puts it away.
new MutationObserver(() => { notice.element.hidden = !notice.element.hasChildNodes(); }).observe(notice.element, { childList: true });
addEventListener("pointerdown", ({ target }) => {
  if (notice.pending === null && !notice.element.contains(/** @type {Node} */ (target))) fill(notice.element, []);
});
