// Questions to ptscope, and the shapes of its answers. Each is a Rust type in the file that is named beside it.

import { button, byId, faint, fill, make, row } from "./dom.js";

/** @import { Child } from "./dom.js" */

/**
 * @typedef {"user" | "kernel" | "guest-user" | "guest-kernel"} Space
 *
 * status.rs
 * @typedef {{id: number, name: string, calls: number}} TrackName
 * @typedef {{name: string, tracks: TrackName[]}} Process
 * @typedef {{kind: "crash" | "hit", text: string, from: number, to: number, call: Sought | null}} Mark
 * @typedef {{target: string, caveat: string | null, stage: string, progress: number | null, problem: string | null, origin: string | null,
 *   extent: [number, number] | null, resolution_ns: number | null, processes: Process[], marks: Mark[]}} Status
 *
 * timeline.rs
 * @typedef {{label: string, name: string, object: string, space: Space}} FunctionName
 * @typedef {{start: number, first: number, duration_ns: number, instructions: number, opening?: string,
 *   closing?: string, marker?: string}} CallFacts
 * @typedef {{from: number, to: number, function: number | null, call?: CallFacts}} Bar
 * @typedef {{from: number, to: number, text: string, woken: number | null, waker: number | null}} Wait
 * @typedef {{from: number, to: number, cause: string, text: string, remedy: string, track: number | null}} Gap
 * @typedef {{first_row: number, rows: Bar[][], density: [number, number][], waits: Wait[]}} Track
 * @typedef {{is_by_instruction: boolean, column: number, depths: Record<number, number>,
 *   tracks: Record<number, Track>, functions: Record<number, FunctionName>, gaps: Gap[]}} Timeline
 *
 * call.rs
 * @typedef {{start: number, track: number, first: number, depth: number}} CallId
 * @typedef {{name: string, tid: number, start?: number, end: number}} Sought
 * @typedef {{id: CallId, function: FunctionName, call: CallFacts}} Frame
 * @typedef {{from: number, to: number, thread: string, flags: string, off_cpu: string | null, stack: Frame[],
 *   more_frames: number}} Call
 *
 * code.rs and source.rs
 * @typedef {{address: string, text: string, count: number, taken: number | null, line: number | null,
 *   origin: string | null}} Instruction
 * @typedef {{path: string, problem: string | null,
 *   lines: {number: number, text: string, instructions: number | null}[]}} Source
 * @typedef {{total: number, is_whole: boolean, instructions: Instruction[], source: Source | null}} Code
 *
 * span.rs
 * @typedef {{name: string | null, label: string, space: Space, calls: number | null}} Match
 * @typedef {{heading: string, totals: string, has_caveats: boolean, columns: string[],
 *   rows: (Match & {cells: string[]})[], more_rows: number}} Table
 * @typedef {{weights: string[], bars: {index: number, depth: number, left: number, width: number, label: string,
 *   amount: string, name: string | null, space: Space | null}[]}} Flame
 *
 * function.rs
 * @typedef {{call: Sought, duration_ns: number, is_timed: boolean, calls: number}} Point
 * @typedef {{summaries: string[], histogram: {from_ns: number, to_ns: number, calls: number}[],
 *   points: Point[]}} Durations
 * @typedef {{text: string, slowest: Sought, typical: Sought | null}} Explanation
 *
 * @typedef {{status: Status, timeline: Timeline, call: Call, find: CallId, step: CallId, code: Code, table: Table,
 *   flame: Flame, search: Match[], function: Durations, explain: Explanation}} Answers
 */

/** An answer that comes sooner than so many milliseconds shows no progress. */
const PATIENCE = 200;
const BUSY_PERIOD = 200;
const IDLE_PERIOD = 2000;

/** @type {Status} */
export const status = {
  target: "", caveat: null, stage: "decoding", progress: null, problem: null, origin: null, extent: null, resolution_ns: null,
  processes: [], marks: [],
};

/**
 * @template {keyof Answers} Question
 * @param {Question} question
 * @param {object} parameters
 * @param {AbortSignal} [signal]
 * @returns {Promise<Answers[Question]>}
 */
export async function ask(question, parameters, signal) {
  const given = Object.entries(parameters).filter(([, value]) => value !== undefined && value !== null);
  const response = await fetch(`${question}?${new URLSearchParams(given)}`, { signal }).catch((error) => {
    if (signal?.aborted) throw error;
    return null;
  });
  // Another server on the same port has another token.
  const isLost = response === null || response.status === 403;
  byId("lost").hidden = !isLost;
  if (isLost) throw new Error("the server is gone");
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** @param {HTMLProgressElement} bar */
export function showProgress(bar) {
  if (status.progress === null) bar.removeAttribute("value");
  else bar.value = status.progress;
  return bar;
}

let lookAtStatusNow = () => {};

/** Keeps `status` up to date. @param {() => void} onNews */
export async function watchStatus(onNews) {
  for (;;) {
    const news = await ask("status", {}).catch(() => null);
    if (news !== null && JSON.stringify(news) !== JSON.stringify(status)) {
      Object.assign(status, news);
      onNews();
    }
    const bars = document.querySelectorAll("progress");
    bars.forEach(showProgress);
    await new Promise((resolve) => {
      lookAtStatusNow = () => resolve(null);
      setTimeout(resolve, news !== null && (bars.length > 0 || news.stage !== "complete") ? BUSY_PERIOD : IDLE_PERIOD);
    });
  }
}

/** An element that shows the answer to one question at a time. */
export class Pane {
  /** @param {HTMLElement} element */
  constructor(element) {
    this.element = element;
    /** What it shows, or is waiting for. @type {string | null} */
    this.subject = null;
    /** @type {AbortController | null} */
    this.pending = null;
  }

  /** Abandons what it is waiting for. It will ask again when it is next shown. */
  rest() {
    if (this.pending === null) return;
    this.pending.abort();
    this.pending = this.subject = null;
    fill(this.element, []);
  }

  /** @param {Child[]} children */
  put(children) {
    this.rest();
    this.subject = null;
    fill(this.element, children);
  }

  /**
   * Does nothing if it has the same `subject` already.
   * @param {unknown} subject
   * @param {string} activity
   * @param {(signal: AbortSignal) => Promise<Child[]>} load
   */
  async show(subject, activity, load) {
    if (JSON.stringify(subject) === this.subject) return;
    this.pending?.abort();
    const pending = this.pending = new AbortController();
    this.subject = JSON.stringify(subject);
    const again = button("Try again", () => {
      this.subject = null;
      this.show(subject, activity, load);
    });
    const abandon = button("Abandon", () => {
      pending.abort();
      this.pending = null;
      fill(this.element, [row([faint("Abandoned."), again])]);
    });
    const timer = setTimeout(() => {
      if (pending.signal.aborted) return;
      fill(this.element, [row([faint(`${activity}…`), showProgress(make("progress")), abandon])]);
      lookAtStatusNow();
    }, PATIENCE);
    const children = await load(pending.signal).catch((/** @type {Error} */ { message }) =>
      [row([make("span", { className: "warning" }, [`${message[0]?.toUpperCase()}${message.slice(1)}.`]), again])]);
    clearTimeout(timer);
    if (pending.signal.aborted) return;
    this.pending = null;
    fill(this.element, children);
  }
}
