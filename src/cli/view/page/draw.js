// Paints the ruler and the tracks.

import { freshContext, styleValue } from "./dom.js";
import { duration, hue, lengthOf, offset } from "./format.js";
import { status } from "./server.js";
import { state } from "./state.js";
import { HEADING, ROW, STRIP, layout } from "./tracks.js";

/** @import { Bar, FunctionName, Gap, Timeline, Track } from "./server.js" */
/** @import { Interval } from "./state.js" */
/** @import { Lane } from "./tracks.js" */

/**
 * @typedef {{from: number, to: number, answer: Timeline}} Part A part of the window, and the answer to draw it from.
 * @typedef {object} Scene
 * @property {Interval} window
 * @property {number} scroll
 * @property {Interval | null} span
 * @property {Gap[]} gaps
 * @property {(track: number) => Part[]} partsOf
 */

/** The top of the ruler's row of gaps and marks. */
export const GAP_ROW = 21;
const LEAST_TICK_PIXELS = 110;
/** A wait gets its arrow if it is so wide. */
const LEAST_ARROW_PIXELS = 12;

/** @param {string} colour @param {number} size @param {[number, number, number, number]} line */
function tile(colour, size, [fromX, fromY, toX, toY]) {
  const canvas = new OffscreenCanvas(size, size);
  const context = /** @type {OffscreenCanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.strokeStyle = colour;
  context.moveTo(fromX, fromY);
  context.lineTo(toX, toY);
  context.stroke();
  return /** @type {CanvasPattern} */ (context.createPattern(canvas, "repeat"));
}

function readPalette() {
  const names = /** @type {const} */ (["paper", "chrome", "line", "ink", "faint", "accent", "alarm", "match"]);
  const colours = /** @type {Record<typeof names[number], string>} */ (
    Object.fromEntries(names.map((name) => [name, styleValue(`--${name}`)])));
  const shade = `${styleValue("--saturation")} ${styleValue("--lightness")}`;
  /** @type {WeakMap<FunctionName, string>} */
  const known = new WeakMap();
  return {
    ...colours,
    barInk: styleValue("--bar-ink"),
    stripes: tile(colours.paper, 3, [0.5, 0, 0.5, 3]),
    hatching: tile(colours.faint, 7, [0, 7, 7, 0]),
    gap: tile(colours.alarm, 6, [0, 6, 6, 0]),
    of(/** @type {FunctionName} */ key) {
      if (!known.has(key)) known.set(key, `hsl(${hue(key.name, key.space)} ${shade})`);
      return known.get(key) ?? "";
    },
  };
}

/** One for each theme, by its paper colour. They are kept, since each allocates canvases. @type {Record<string, ReturnType<typeof readPalette>>} */
const palettes = {};

/** The ruler counts from `base`, in steps that are never finer than the clock. @param {Interval} window @param {number} width */
export function ticksOf([from, to], width) {
  const least = Math.max((to - from) * LEAST_TICK_PIXELS / width, status.resolution_ns ?? 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
  const round = 100 * power;
  const base = from < 10 * round ? 0 : Math.floor(from / round) * round;
  const first = Math.ceil(from / step);
  const positions = Array.from({ length: Math.floor(to / step) - first + 1 }, (_, index) => (first + index) * step);
  return { base, round, step, positions };
}

/** While a function's panel is open, its calls stand out. @param {FunctionName} name */
const standsOut = ({ name }) => state.tab === "function" && name === state.name;

class Painter {
  /** @param {HTMLCanvasElement} canvas @param {Scene} scene */
  constructor(canvas, scene) {
    this.context = freshContext(canvas);
    this.width = canvas.clientWidth;
    this.height = canvas.clientHeight;
    this.scene = scene;
    this.palette = palettes[styleValue("--paper")] ??= readPalette();
    this.ticks = ticksOf(scene.window, this.width);
  }

  /** A canvas draws badly far outside itself, so this stays near it. @param {number} position */
  x(position) {
    const [from, to] = this.scene.window;
    return Math.max(-20, Math.min((position - from) / (to - from) * this.width, this.width + 20));
  }

  /** @param {{from: number, to: number}} time @param {number} top @param {number} height @param {string | CanvasPattern} paint */
  band({ from, to }, top, height, paint, alpha = 1) {
    const left = this.x(from);
    this.context.globalAlpha = alpha;
    this.context.fillStyle = paint;
    this.context.fillRect(left, top, Math.max(this.x(to) - left, 1), height);
    this.context.globalAlpha = 1;
  }

  /** Cuts `text` to `room`. Returns the room that is left. @param {string} text @param {number} x @param {number} y @param {number} room @param {string} colour */
  write(text, x, y, room, colour) {
    const width = this.context.measureText(text).width;
    const fitting = Math.floor(text.length * (room - 10) / width);
    this.context.fillStyle = colour;
    if (width <= room) this.context.fillText(text, x, y);
    else if (fitting >= 2) this.context.fillText(`${text.slice(0, fitting)}…`, x, y);
    return room - width;
  }

  /** Bites pieces out of a bar's edge. @param {number} x @param {number} top @param {1 | -1} inward */
  tear(x, top, inward) {
    const { context } = this;
    context.beginPath();
    for (let step = 0; step <= 6; step++) context.lineTo(x + (step % 2) * 5 * inward, top + step * (ROW - 1) / 6);
    context.fillStyle = this.palette.paper;
    context.fill();
  }

  /** @param {Bar} bar @param {FunctionName} name @param {number} top */
  bar(bar, name, top) {
    const { context, palette } = this;
    const { call } = bar;
    const [left, right] = [this.x(bar.from), this.x(bar.to)];
    const width = Math.max(right - left - (call && right - left > 3 ? 1 : 0), 1);
    context.fillStyle = standsOut(name) ? palette.match : palette.of(name);
    context.fillRect(left, top, width, ROW - 1);
    if (call?.marker === "[uncertain]") this.band(bar, top, ROW - 1, palette.hatching, 0.55);
    if (width > 8 && call) {
      if (call.opening) this.tear(left, top, 1);
      if (call.closing) this.tear(left + width, top, -1);
      if (call.duration_ns === 0) {
        context.strokeStyle = palette.faint;
        context.setLineDash([1, 2]);
        context.strokeRect(left + 0.5, top + 0.5, width - 1, ROW - 2);
        context.setLineDash([]);
      }
    }
  }

  /** Comes after all that fades the bar. @param {Bar} bar @param {FunctionName} name @param {number} top */
  label({ from, to, call }, name, top) {
    const { context, palette } = this;
    const start = Math.max(this.x(from), 0) + (call?.opening ? 7 : 3);
    const room = Math.min(this.x(to), this.width) - start - (call?.closing ? 7 : 2);
    if (room < 18) return;
    const text = call?.marker ? `${call.marker} › ${name.label}` : name.label;
    const rest = this.write(text, start, top + ROW / 2, room, palette.barInk) - 8;
    const more = call ? lengthOf(call, status.resolution_ns) : "many calls";
    context.globalAlpha = 0.7;
    if (rest > 6.5 * more.length) context.fillText(more, start + room - rest, top + ROW / 2);
    context.globalAlpha = 1;
  }

  /** @param {Bar} bar @param {number} top */
  outline({ from, to }, top) {
    const { context } = this;
    context.strokeStyle = this.palette.ink;
    context.lineWidth = 2;
    context.strokeRect(this.x(from) + 1, top + 0.5, Math.max(this.x(to) - this.x(from) - 3, 1), ROW - 2);
    context.lineWidth = 1;
  }

  /** @param {Lane} lane @param {Track} track @param {Part} part */
  track(lane, track, { from, to, answer }) {
    const { palette } = this;
    const top = lane.top - this.scene.scroll;
    const isInSight = (/** @type {{from: number, to: number}} */ time) => time.to >= from && time.from <= to;
    for (const [start, calls] of track.density) {
      const height = Math.min(3 + 2.6 * Math.log10(calls), STRIP - 4);
      const column = { from: start, to: start + answer.column };
      if (isInSight(column)) this.band(column, top + STRIP - 2 - height, height, palette.faint, 0.5);
    }
    const rows = track.rows.map((bars, index) => ({ bars, depth: track.first_row + index }))
      .map(({ bars, depth }) => ({ bars: bars.filter(isInSight), depth, y: top + STRIP + depth * ROW }))
      .filter(({ depth, y }) => depth < lane.rows && y > -ROW && y < this.height);
    const nameOf = (/** @type {Bar} */ bar) => (bar.function === null ? null : answer.functions[bar.function]);
    for (const { bars, y } of rows) {
      const draw = (/** @type {Bar} */ bar) => {
        const name = nameOf(bar);
        if (name) this.bar(bar, name, y);
        else this.band(bar, y, ROW / 2, palette.faint, 0.35);
      };
      const short = bars.filter(({ call }) => !call);
      short.forEach(draw);
      // The stripes have the colour of the paper, so one band serves the whole row.
      if (short.length > 0) this.band({ from, to }, y, ROW - 1, palette.stripes, 0.55);
      // Bars of short calls are wider than those calls, so single calls go over them.
      bars.filter(({ call }) => call).forEach(draw);
    }
    for (const wait of track.waits.filter(isInSight)) {
      this.band(wait, top + STRIP, lane.bottom - lane.top - STRIP, palette.paper, 0.5);
      this.band(wait, top + STRIP - 4, 2, palette.accent, 0.7);
      const start = Math.max(this.x(wait.from), 0) + 3;
      const room = Math.min(this.x(wait.to), this.width) - start - 3;
      if (room > 90) this.write(wait.text, start, top + STRIP / 2 - 1, room, palette.faint);
    }
    const selected = state.call?.track === lane.id ? state.call : null;
    for (const { bars, depth, y } of rows) {
      for (const bar of bars) {
        const name = nameOf(bar);
        if (name) this.label(bar, name, y);
        if (selected?.depth === depth && bar.call?.first === selected.first && bar.call.start === selected.start) {
          this.outline(bar, y);
        }
      }
    }
  }

  /** @param {Lane} lane */
  lane(lane) {
    const { context, scene, palette } = this;
    const [top, height] = [lane.top - scene.scroll, lane.bottom - lane.top];
    const parts = scene.partsOf(lane.id);
    const [first, last] = status.extent ?? scene.window;
    let drawn = Math.max(scene.window[0], first);
    for (const part of parts) {
      // What has yet to come must not look idle.
      if (part.from > drawn) this.band({ from: drawn, to: part.from }, top, height, palette.hatching, 0.25);
      drawn = part.to;
      context.save();
      context.beginPath();
      context.rect(this.x(part.from), top, this.x(part.to) - this.x(part.from), height);
      context.clip();
      this.track(lane, part.answer.tracks[lane.id], part);
      context.restore();
    }
    const end = Math.min(scene.window[1], last);
    if (drawn < end) this.band({ from: drawn, to: end }, top, height, palette.hatching, 0.25);
  }

  /** From the thread that ends a wait to the one that has waited. @param {Lane} lane */
  wakeUps(lane) {
    const { context, scene } = this;
    const waits = scene.partsOf(lane.id).flatMap(({ from, to, answer }) =>
      answer.tracks[lane.id].waits.filter((wait) => from <= wait.to && wait.to <= to));
    context.strokeStyle = context.fillStyle = this.palette.accent;
    for (const { from, to, woken, waker } of waits) {
      const source = layout.lanes.find(({ id }) => id === waker);
      if (woken === null || !source || this.x(to) - this.x(from) < LEAST_ARROW_PIXELS) continue;
      const [startY, endY] = [source, lane].map(({ top }) => top - scene.scroll + STRIP - 4);
      const [startX, endX] = [this.x(woken), this.x(to)];
      const back = endY > startY ? -7 : 7;
      context.beginPath();
      context.moveTo(startX, startY);
      context.bezierCurveTo(startX, (startY + endY) / 2, endX, (startY + endY) / 2, endX, endY);
      context.stroke();
      context.beginPath();
      context.arc(startX, startY, 2.5, 0, 2 * Math.PI);
      context.moveTo(endX, endY);
      context.lineTo(endX - 3.5, endY + back);
      context.lineTo(endX + 3.5, endY + back);
      context.fill();
    }
  }

  /** The selected span, the crash and the hit, from top to bottom. */
  overlays() {
    const { palette, height, scene: { span } } = this;
    const line = (/** @type {number} */ at, /** @type {string} */ colour) => this.band({ from: at, to: at }, 0, height, colour);
    if (span) {
      this.band({ from: span[0], to: span[1] }, 0, height, palette.accent, 0.13);
      span.forEach((edge) => line(edge, palette.accent));
    }
    for (const { kind, from, to } of status.marks) {
      [from, to].forEach((edge) => line(edge, kind === "crash" ? palette.alarm : palette.accent));
    }
  }
}

/** @param {HTMLCanvasElement} canvas @param {Scene} scene */
export function drawPlot(canvas, scene) {
  const painter = new Painter(canvas, scene);
  const { palette, height } = painter;
  const all = { from: -Infinity, to: Infinity };
  for (const at of painter.ticks.positions) painter.band({ from: at, to: at }, 0, height, palette.line, 0.6);
  for (const top of layout.headings) {
    painter.band(all, top - scene.scroll, HEADING, palette.chrome, 0.8);
    painter.band(all, top - scene.scroll, 1, palette.line);
  }
  const inSight = layout.lanes.filter(({ top, bottom }) => bottom > scene.scroll && top < scene.scroll + height);
  inSight.forEach((lane) => painter.lane(lane));
  for (const gap of scene.gaps) {
    const lane = layout.lanes.find(({ id }) => id === gap.track);
    const [top, extent] = lane ? [lane.top - scene.scroll, lane.bottom - lane.top] : [0, height];
    painter.band(gap, top, extent, palette.alarm, 0.1);
    painter.band(gap, top, extent, palette.gap, 0.3);
  }
  inSight.forEach((lane) => painter.wakeUps(lane));
  painter.overlays();
}

/** @param {HTMLCanvasElement} canvas @param {Scene} scene */
export function drawRuler(canvas, scene) {
  const painter = new Painter(canvas, scene);
  const { palette, width, height, ticks: { base, step, positions } } = painter;
  const resolution = status.resolution_ns;
  for (const at of positions) {
    painter.band({ from: at, to: at }, 2, GAP_ROW - 4, palette.faint, 0.6);
    painter.write(`${base === 0 ? "" : "+"}${offset(at - base, step)}`, painter.x(at) + 4, 11, Infinity, palette.faint);
  }
  const middle = (GAP_ROW + height) / 2;
  if (resolution === null || scene.window[1] - scene.window[0] < 20 * resolution) {
    const clock = resolution === null ? "This trace has a timestamp only now and then" : `The clock ticks every ${duration(resolution)}`;
    painter.write(`${clock}. Calls within a tick are in order, and spaced by their instructions.`, 4, middle, width, palette.faint);
  }
  for (const gap of scene.gaps) {
    painter.band(gap, GAP_ROW + 1, height - GAP_ROW - 3, palette.alarm);
    const start = Math.max(painter.x(gap.from), 0) + 3;
    painter.write(`gap: ${gap.text}`, start, middle, Math.min(painter.x(gap.to), width) - start, palette.paper);
  }
  for (const mark of status.marks) {
    const [left, right] = [painter.x(mark.from), painter.x(mark.to)];
    if (right < 0 || left > width) continue;
    const text = `${mark.kind}: ${mark.text}`.slice(0, 90);
    const length = painter.context.measureText(text).width + 8;
    const start = Math.max(0, left + length > width ? Math.min(right, width) - length : left);
    const colour = mark.kind === "crash" ? palette.alarm : palette.accent;
    painter.band(mark, GAP_ROW + 1, height - GAP_ROW - 3, colour);
    painter.context.fillRect(start, GAP_ROW + 1, length, height - GAP_ROW - 3);
    painter.write(text, start + 4, middle, Infinity, palette.paper);
  }
  painter.overlays();
}
