// All that the user has chosen. It lives in the URL, so a link restores the view, and Back goes to the one before.

/** @import { CallId } from "./server.js" */

/**
 * @typedef {[number, number]} Interval Positions, which are nanoseconds since the start of the timeline.
 * @typedef {object} State
 * @property {Interval | null} window Without one, the whole run is in sight.
 * @property {number} scroll
 * @property {number[]} opened The tracks that the user has opened, and those that were closed.
 * @property {number[]} closed
 * @property {string} tab
 * @property {Interval | null} span
 * @property {string} sort
 * @property {string} weight
 * @property {number} focus The bar that fills the flame graph.
 * @property {CallId | null} call
 * @property {string} name That of a function.
 */

/** @type {State} */
const DEFAULTS = {
  window: null, scroll: 0, opened: [], closed: [], tab: "span", span: null, sort: "instructions",
  weight: "instructions", focus: 0, call: null, name: "",
};

/** The key of `report --sort` for each column that has one. @type {Record<string, string>} */
export const SORT_KEYS = {
  "instructions": "instructions", "+inlined": "inlined", "calls": "calls", "self": "self", "total": "total",
  "elapsed": "elapsed", "cycles": "cycles", "function": "name",
};

/** Movements with less than so many milliseconds between them are one step of the history. */
const GESTURE_PAUSE = 1200;
/** Browsers refuse many changes of the history in a short time. */
const SAVE_DELAY = 150;

/** @param {string} text */
const numbers = (text) => text.split(",").map(parseFloat).filter(Number.isFinite);

/** @param {string} text @returns {Interval | null} */
function interval(text) {
  const [from, to] = numbers(text);
  return from < to ? [from, to] : null;
}

/** @returns {State} */
function fromUrl() {
  const parts = new URLSearchParams(location.hash.slice(1));
  const text = (/** @type {keyof State} */ key) => parts.get(key) ?? String(DEFAULTS[key] ?? "");
  const [start, track, first, depth] = numbers(text("call"));
  return {
    window: interval(text("window")),
    scroll: numbers(text("scroll"))[0] ?? 0,
    opened: numbers(text("opened")),
    closed: numbers(text("closed")),
    tab: ["call", "function"].includes(text("tab")) ? text("tab") : "span",
    span: interval(text("span")),
    sort: Object.values(SORT_KEYS).includes(text("sort")) ? text("sort") : DEFAULTS.sort,
    weight: text("weight"),
    focus: numbers(text("focus"))[0] ?? 0,
    call: [track, first, depth].every((part) => Number.isSafeInteger(part) && part >= 0) ? { start, track, first, depth } : null,
    name: text("name"),
  };
}

export const state = fromUrl();

function toUrl() {
  const { call } = state;
  const values = Object.entries({ ...state, call: call && [call.start, call.track, call.first, call.depth] });
  const chosen = values.filter(([key, value]) => String(value) !== String(DEFAULTS[/** @type {keyof State} */ (key)]));
  return `#${new URLSearchParams(chosen.map(([key, value]) => [key, String(value)]))}`.replaceAll("%2C", ",");
}

/** @type {(() => void)[]} */
const listeners = [];
let lastMovement = -Infinity;
let pendingSave = 0;

function save() {
  clearTimeout(pendingSave);
  history.replaceState(null, "", toUrl());
}

/** @param {() => void} listener */
export const onChange = (listener) => listeners.push(listener);

/** Makes a step that Back undoes. @param {Partial<State>} changes */
export function choose(changes) {
  save();
  const before = toUrl();
  Object.assign(state, changes);
  if (toUrl() !== before) history.pushState(null, "", toUrl());
  lastMovement = -Infinity;
  listeners.forEach((listener) => listener());
}

/** Changes the present step. @param {Partial<State>} changes */
export function adjust(changes) {
  Object.assign(state, changes);
  clearTimeout(pendingSave);
  pendingSave = setTimeout(save, SAVE_DELAY);
  listeners.forEach((listener) => listener());
}

/** One movement of many. @param {Partial<State>} changes */
export function move(changes) {
  (performance.now() - lastMovement > GESTURE_PAUSE ? choose : adjust)(changes);
  lastMovement = performance.now();
}

addEventListener("popstate", () => {
  lastMovement = -Infinity;
  adjust(fromUrl());
});
