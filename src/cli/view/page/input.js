// The pointer and the keys.

import { selectTimeOfCall, step, zoomToCall } from "./call.js";
import { byId, showTooltip } from "./dom.js";
import { GAP_ROW } from "./draw.js";
import { counted, lengthOf } from "./format.js";
import { showKeys, toggleTheme } from "./header.js";
import { status } from "./server.js";
import { adjust, choose, move, state } from "./state.js";
import {
  around, confined, currentWindow, gapsInSight, partsOf, plot, pointer, positionAt, refreshTimeline, ruler,
} from "./timeline.js";
import { ROW, STRIP, laneAt } from "./tracks.js";

/** @import { Bar, CallId } from "./server.js" */

/** A pointer that moves less than so many pixels while it is down has clicked. */
const CLICK_PIXELS = 4;
/** A key that is held goes on after so many milliseconds, with a step for each time that they pass. */
const KEY_PERIOD = 110;

/** @param {number} factor @param {number} x */
function zoom(factor, x) {
  const [[from, to], at] = [currentWindow(), positionAt(x)];
  move({ window: confined([at - (at - from) * factor, at + (to - at) * factor]) });
}

/** @param {number} right @param {number} down In pixels. */
function pan(right, down) {
  const window = confined([positionAt(right), positionAt(plot.clientWidth + right)]);
  const scroll = Math.max(0, Math.round(state.scroll + down));
  if (right === 0) adjust({ scroll });
  else move({ window: state.window && window, scroll });
}

/** @param {number} x */
function isUnder(x) {
  const [from, to] = [positionAt(x - 1), positionAt(x + 1)];
  return (/** @type {{from: number, to: number}} */ time) => time.from <= to && time.to >= from;
}

/** @param {number} x @param {number | undefined} track */
function gapLines(x, track) {
  const gap = gapsInSight().filter(isUnder(x)).find((each) => track === undefined || (each.track ?? track) === track);
  return gap ? [`Gap: ${gap.text}`, `Remedy: ${gap.remedy}`] : [];
}

/** What is drawn at a point of the plot. @param {number} x @param {number} y @returns {{lines: string[], bar?: Bar, id?: CallId}} */
function thingAt(x, y) {
  const lane = laneAt(y + state.scroll);
  const part = lane && partsOf(lane.id).find(isUnder(x));
  const gaps = gapLines(x, lane?.id);
  if (!lane || !part) return { lines: gaps };
  const { functions, column, tracks: { [lane.id]: track } } = part.answer;
  const depth = Math.floor((y + state.scroll - lane.top - STRIP) / ROW);
  const waits = track.waits.filter(isUnder(x)).slice(0, 1).map(({ text }) => text);
  if (depth < 0) {
    const [, calls] = track.density.find(([from]) => isUnder(x)({ from, to: from + column })) ?? [];
    return { lines: [...waits, ...(calls ? [`${counted(calls, "call")} in this column`] : []), ...gaps] };
  }
  const bars = (track.rows[depth - track.first_row] ?? []).filter(isUnder(x));
  const at = positionAt(x);
  const bar = bars.find(({ from, to, call }) => call && from <= at && at <= to) ?? bars[0];
  if (!bar) return { lines: gaps };
  const name = bar.function === null ? null : functions[bar.function];
  if (!bar.call || !name) {
    return { bar, lines: [`Calls that are too short to draw${name ? `, such as ${name.label}` : ""}`, "Click to zoom in.", ...gaps] };
  }
  const { start, first, instructions, opening, closing, marker } = bar.call;
  const remarks = [opening, closing, marker && `called from ${marker}`].filter(Boolean).join("; ");
  const lines = [
    name.name.slice(0, 400),
    `${lengthOf(bar.call, status.resolution_ns)}, ${counted(instructions, "instruction")}`,
    `${name.object}${name.space === "user" ? "" : ` (${name.space})`}`,
  ];
  return { bar, id: { start, track: lane.id, first, depth }, lines: [...lines, ...(remarks ? [remarks] : []), ...waits, ...gaps] };
}

/** @param {MouseEvent} event */
function click({ offsetX, offsetY }) {
  const { bar, id } = thingAt(offsetX, offsetY);
  if (id) choose({ call: id, tab: "call" });
  else if (bar) zoom(1 / 8, offsetX);
}

/**
 * Follows a pointer from when it goes down.
 * @param {HTMLElement} element
 * @param {(down: PointerEvent) => {drag: (event: PointerEvent) => void, drop?: () => void, click?: () => void}} begin
 */
function onDrag(element, begin) {
  element.addEventListener("pointerdown", (down) => {
    if (down.button !== 0) return;
    const [gesture, ended] = [begin(down), new AbortController()];
    let hasMoved = false;
    element.setPointerCapture(down.pointerId);
    element.addEventListener("pointermove", (event) => {
      hasMoved ||= Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) >= CLICK_PIXELS;
      if (hasMoved) gesture.drag(event);
    }, { signal: ended.signal });
    element.addEventListener("lostpointercapture", () => {
      ended.abort();
      (hasMoved ? gesture.drop : gesture.click)?.();
    }, { signal: ended.signal });
  });
}

/** @param {PointerEvent} down */
function selecting(down) {
  const start = positionAt(down.offsetX);
  return {
    drag(/** @type {PointerEvent} */ { offsetX }) {
      pointer.span = [Math.min(start, positionAt(offsetX)), Math.max(start, positionAt(offsetX))];
      refreshTimeline();
    },
    drop() {
      const [from, to] = pointer.span ?? [0, 0];
      pointer.span = null;
      choose({ span: from < to ? [Math.floor(from), Math.ceil(to)] : null, focus: 0, tab: "span" });
    },
    click: () => choose({ span: null, focus: 0 }),
  };
}

/** @param {PointerEvent} down */
function panning(down) {
  let last = down;
  return {
    drag(/** @type {PointerEvent} */ event) {
      pan(last.clientX - event.clientX, last.clientY - event.clientY);
      last = event;
    },
    click: () => click(down),
  };
}

/** @param {WheelEvent} event */
function wheel(event) {
  event.preventDefault();
  const [right, down] = [event.deltaX, event.deltaY].map((delta) => (event.deltaMode === 0 ? delta : delta * ROW));
  if (event.shiftKey) pan(0, down || right);
  else if (Math.abs(right) > Math.abs(down)) pan(right, 0);
  // A pinch comes as small turns of the wheel, with Ctrl.
  else zoom(2 ** (down / (event.ctrlKey && Math.abs(down) < 50 ? 40 : 160)), event.offsetX);
}

/** By their places on the keyboard. Each takes a number of steps. @type {Record<string, (steps: number) => void>} */
const MOVES = {
  KeyW: (steps) => zoom(1.5 ** -steps, Number.isNaN(pointer.x) ? plot.clientWidth / 2 : pointer.x),
  KeyS: (steps) => MOVES.KeyW(-steps),
  KeyA: (steps) => pan(-steps * plot.clientWidth / 10, 0),
  KeyD: (steps) => MOVES.KeyA(-steps),
  ArrowLeft: (steps) => MOVES.KeyA(steps),
  ArrowRight: (steps) => MOVES.KeyD(steps),
  ArrowUp: (steps) => pan(0, -steps * 4 * ROW),
  ArrowDown: (steps) => MOVES.ArrowUp(-steps),
};

/** @type {Record<string, () => void>} */
const COMMANDS = {
  "?": showKeys,
  "/": () => byId("search-text").focus(),
  "0": () => choose({ window: null }),
  "f": () => (state.span && (state.tab === "span" || !state.call) ? choose({ window: around(...state.span) }) : zoomToCall()),
  "m": selectTimeOfCall,
  "n": () => step(true),
  "p": () => step(false),
  "t": toggleTheme,
  "escape": () => choose({ span: null, focus: 0, call: null, name: "", tab: "span" }),
};

/** @type {Set<string>} */
const held = new Set();

/** @param {string} code */
function hold(code) {
  held.add(code);
  MOVES[code](1);
  let last = performance.now() + KEY_PERIOD;
  const goOn = (/** @type {number} */ now) => {
    if (!held.has(code)) return;
    if (now > last) MOVES[code](Math.min((now - last) / KEY_PERIOD, 1));
    last = Math.max(last, now);
    requestAnimationFrame(goOn);
  };
  requestAnimationFrame(goOn);
}

/** @param {KeyboardEvent} event */
function keyDown(event) {
  const isTyping = event.target instanceof Element && event.target.closest("#search, dialog") !== null;
  const command = COMMANDS[event.key.toLowerCase()];
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !(command || event.code in MOVES)) return;
  event.preventDefault();
  if (!(event.code in MOVES)) command();
  else if (!held.has(event.code)) hold(event.code);
}

export function listenToInput() {
  onDrag(ruler, selecting);
  onDrag(plot, (down) => (down.shiftKey ? selecting(down) : panning(down)));
  onDrag(byId("splitter"), () => ({
    drag({ clientY }) {
      byId("timeline").style.flexBasis = `${Math.min(clientY, innerHeight - 60) - byId("timeline").offsetTop}px`;
    },
  }));
  plot.addEventListener("dblclick", ({ offsetX, offsetY }) => {
    const { bar, id } = thingAt(offsetX, offsetY);
    if (bar && id) choose({ window: around(bar.from, bar.to) });
  });
  plot.addEventListener("pointermove", (event) => {
    Object.assign(pointer, { x: event.offsetX, y: event.offsetY });
    const { lines, bar } = thingAt(event.offsetX, event.offsetY);
    plot.style.cursor = bar ? "pointer" : "grab";
    showTooltip(event.buttons ? [] : lines, event);
  });
  ruler.addEventListener("pointermove", (event) =>
    showTooltip(event.offsetY > GAP_ROW && !event.buttons ? gapLines(event.offsetX, undefined) : [], event));
  for (const canvas of [plot, ruler]) {
    canvas.addEventListener("wheel", wheel, { passive: false });
    canvas.addEventListener("pointerleave", () => {
      Object.assign(pointer, { x: NaN, y: NaN });
      showTooltip([]);
    });
  }
  addEventListener("keydown", keyDown);
  addEventListener("keyup", ({ code }) => held.delete(code));
  addEventListener("blur", () => held.clear());
}
