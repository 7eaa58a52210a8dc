// Keeps the timeline drawn from the answers that are at hand, and asks for the one that the window needs.

import { byId } from "./dom.js";
import { drawPlot, drawRuler, ticksOf } from "./draw.js";
import { duration, offset } from "./format.js";
import { ask, status } from "./server.js";
import { adjust, state } from "./state.js";
import { ROW, STRIP, laneAt, layOut, layout } from "./tracks.js";

/** @import { Part, Scene } from "./draw.js" */
/** @import { Timeline } from "./server.js" */
/** @import { Interval } from "./state.js" */

export const plot = /** @type {HTMLCanvasElement} */ (byId("plot"));
export const ruler = /** @type {HTMLCanvasElement} */ (byId("ruler"));
const scroller = byId("scroller");

const MAX_ANSWERS = 5;
/** So many pixels above and below the screen are asked for too. */
const SPARE_HEIGHT = 200;
/** In nanoseconds. It has room for a single instruction of a fast processor. */
const LEAST_WINDOW = 0.02;

/** The newest first. The last is always the widest, since it is the one to fall back on. @type {Part[]} */
let answers = [];
/** @type {Record<number, number>} */
let depths = {};
let answered = "";
let isAsking = false;
let frame = 0;
/** The call that is to be brought into sight, once its track has its height. @type {{track: number, depth: number} | null} */
let sought = null;

/** `y` keeps the track beneath it in place when those above change their height. `span` is one that is being dragged out. */
export const pointer = { x: NaN, y: NaN, span: /** @type {Interval | null} */ (null) };

/** @returns {Interval} */
export function wholeRun() {
  const [from, to] = status.extent ?? [0, 1];
  return [from - (to - from) / 200, to + (to - from) / 200];
}

/** A URL can name any window. */
export function currentWindow() {
  const [[first, last], chosen] = [wholeRun(), state.window];
  const isAstray = chosen && status.stage === "complete" && (chosen[1] < first || chosen[0] > last || chosen[1] - chosen[0] > last - first);
  return (isAstray ? confined(chosen) : chosen) ?? wholeRun();
}

/** The nearest window that lies within the run. `null` stands for all of it. @param {Interval} window @returns {Interval | null} */
export function confined([from, to]) {
  const [first, last] = wholeRun();
  // A double has 16 digits, so a window far from the origin cannot be as short.
  const length = Math.max(to - from, LEAST_WINDOW, Math.abs(to) * 1e-13);
  const start = Math.max(first, Math.min((from + to - length) / 2, last - length));
  return length >= last - first ? null : [start, start + length];
}

/** A window with some room on both sides of `from` and `to`. @param {number} from @param {number} to */
export function around(from, to) {
  const room = (to - from) / 6 || (status.resolution_ns ?? 1000);
  return confined([from - room, to + room]);
}

/** @param {number} x */
export function positionAt(x) {
  const [from, to] = currentWindow();
  return from + (to - from) * x / plot.clientWidth;
}

/** @param {{track: number, depth: number}} call */
export function bringIntoSight(call) {
  sought = call;
  refreshTimeline();
}

/** The parts of the window that there are answers for, in order. @param {number} track */
export function partsOf(track) {
  /** @type {Part[]} */
  const parts = [];
  let missing = [currentWindow()];
  for (const { from, to, answer } of answers.filter(({ answer }) => track in answer.tracks)) {
    missing = missing.flatMap(([start, end]) => {
      const part = { from: Math.max(start, from), to: Math.min(end, to), answer };
      if (part.from >= part.to) return [[start, end]];
      parts.push(part);
      return /** @type {Interval[]} */ ([[start, part.from], [part.to, end]]).filter(([left, right]) => left < right);
    });
  }
  return parts.sort((a, b) => a.from - b.from);
}

export function gapsInSight() {
  const [from, to] = currentWindow();
  return (answers.find((part) => part.from <= from && to <= part.to) ?? answers[0])?.answer.gaps ?? [];
}

function question() {
  const [top, bottom] = [state.scroll - SPARE_HEIGHT, state.scroll + plot.clientHeight + SPARE_HEIGHT];
  // Rows go by tens, so that a little scrolling needs no new answer.
  const rowAt = (/** @type {number} */ y) => Math.max(0, Math.floor((y - STRIP) / ROW / 10) * 10);
  const tracks = layout.lanes.filter((lane) => lane.bottom > top && lane.top < bottom).map(({ id, top: own, isOpen }) =>
    `${id}:${isOpen ? rowAt(top - own) : 0}:${isOpen ? rowAt(bottom - own) + 10 : 0}`);
  const [from, to] = currentWindow();
  return { from, to, pixels: Math.max(plot.clientWidth, 1), tracks: tracks.join() };
}

/** @param {Timeline} answer */
function takeDepths(answer) {
  const anchor = laneAt(state.scroll + (pointer.y || 0));
  depths = answer.depths;
  layOut(depths);
  const moved = layout.lanes.find(({ id }) => id === anchor?.id);
  if (anchor && moved && moved.top !== anchor.top && answers.length > 1) {
    adjust({ scroll: Math.max(0, state.scroll + moved.top - anchor.top) });
  }
}

async function askIfNeeded() {
  const next = question();
  const subject = JSON.stringify([next, status.stage, status.stage === "complete" || status.progress]);
  plot.ariaBusy = String(isAsking || subject !== answered);
  if (isAsking || subject === answered) return;
  isAsking = true;
  const answer = await ask("timeline", next).catch(() => null);
  [isAsking, answered] = [false, subject];
  if (answer !== null) {
    const isOutdated = (/** @type {Part} */ old) => status.stage !== "complete" || (next.from <= old.from && old.to <= next.to);
    const older = answers.filter((old) => !isOutdated(old));
    const widest = older.reduce((a, b) => (b.to - b.from > a.to - a.from ? b : a), older[0]);
    const recent = older.filter((old) => old !== widest).slice(0, MAX_ANSWERS - 2);
    answers = [{ from: next.from, to: next.to, answer }, ...recent, ...(widest ? [widest] : [])];
    takeDepths(answer);
  }
  refreshTimeline();
}

function scrollToSought() {
  const lane = layout.lanes.find(({ id }) => id === sought?.track);
  const [from, to] = currentWindow();
  if (!sought || !lane || answers[0]?.from !== from || answers[0].to !== to) return;
  const y = lane.top + STRIP + sought.depth * ROW;
  if (y < state.scroll || y + 3 * ROW > state.scroll + plot.clientHeight) {
    adjust({ scroll: Math.max(0, Math.round(y - plot.clientHeight / 2)) });
  }
  if (lane.id in answers[0].answer.tracks) sought = null;
}

function draw() {
  frame = 0;
  if (status.extent === null) return;
  layOut(depths);
  scrollToSought();
  // Until there is an answer, the tracks are too low to be scrolled as far as a URL says.
  if (answers.length > 0) {
    const scroll = Math.max(0, Math.min(state.scroll, scroller.scrollHeight - scroller.clientHeight));
    if (scroll !== state.scroll && !sought) adjust({ scroll });
    scroller.scrollTop = scroll;
  }
  const window = currentWindow();
  /** @type {Scene} */
  const scene = { window, scroll: scroller.scrollTop, span: pointer.span ?? state.span, gaps: gapsInSight(), partsOf };
  drawRuler(ruler, scene);
  drawPlot(plot, scene);
  const { base, round } = ticksOf(window, plot.clientWidth);
  byId("corner").textContent = `${base === 0 ? "from the start" : `from ${offset(base, round)}`}\n${duration(window[1] - window[0])} in sight`;
  byId("corner").title = `The start is at ${status.origin}, as --time takes it.`;
  askIfNeeded();
}

export function refreshTimeline() {
  plot.ariaBusy = "true";
  frame ||= requestAnimationFrame(draw);
}

scroller.addEventListener("scroll", () => {
  if (Math.abs(scroller.scrollTop - state.scroll) >= 1 && !frame && !sought) adjust({ scroll: Math.round(scroller.scrollTop) });
});
new ResizeObserver(refreshTimeline).observe(plot);
