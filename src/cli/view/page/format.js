// Words and colours for what is drawn too often to be asked for.

/** @import { CallFacts, Space } from "./server.js" */

const UNITS = ["ns", "µs", "ms", "s"];

/** The first hue of each space, and how many follow it. @type {Record<Space, [number, number]>} */
const HUES = { "user": [12, 52], "kernel": [188, 46], "guest-user": [92, 62], "guest-kernel": [256, 40] };

/** @param {number} value */
export const count = (value) => value.toLocaleString("en-US");

/** @param {number} value @param {string} noun */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** The index of the largest unit that fits. @param {number} nanoseconds */
const unitOf = (nanoseconds) => Math.min(3, Math.floor(Math.log10(Math.max(nanoseconds / 0.9995, 1)) / 3));

/** With three significant digits, as the commands print it. @param {number} nanoseconds */
export function duration(nanoseconds) {
  const unit = unitOf(nanoseconds);
  const scaled = nanoseconds / 1000 ** unit;
  return `${scaled.toFixed(unit === 0 ? 0 : Number(scaled < 99.95) + Number(scaled < 9.995))} ${UNITS[unit]}`;
}

/** With the digits that tell it from a time that is `step` later. @param {number} nanoseconds @param {number} step */
export function offset(nanoseconds, step) {
  const unit = unitOf(Math.abs(nanoseconds));
  const digits = Math.max(0, 3 * unit - Math.floor(Math.log10(step) + 1e-9));
  return nanoseconds === 0 ? "0" : `${(nanoseconds / 1000 ** unit).toFixed(digits)} ${UNITS[unit]}`;
}

/** A call within which the clock has not moved is only known to be short. @param {number} nanoseconds @param {number | null} resolution */
export function callDuration(nanoseconds, resolution) {
  if (nanoseconds !== 0) return duration(nanoseconds);
  return resolution === null ? "unknown" : `<${duration(resolution)}`;
}

/** @param {CallFacts} call @param {number | null} resolution */
export function lengthOf(call, resolution) {
  return call.opening || call.closing ? `≥${duration(call.duration_ns)}` : callDuration(call.duration_ns, resolution);
}

/** A range of hues for each space, and one of them for each name. @param {string} name @param {Space} space */
export function hue(name, space) {
  let hash = 0;
  for (let index = 0; index < name.length; index++) hash = Math.imul(hash ^ name.charCodeAt(index), 0x9e3779b1) >>> 0;
  const [first, range] = HUES[space];
  return first + (hash >>> 8) % range;
}
