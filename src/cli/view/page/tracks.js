// Where each track lies, and the labels that open and close them.

import { byId, fill, make } from "./dom.js";
import { counted } from "./format.js";
import { status } from "./server.js";
import { choose, state } from "./state.js";

/** @import { TrackName } from "./server.js" */

/** Heights in pixels: of a process's name, of the strip above a track's calls, and of one row of those. */
export const HEADING = 21;
export const STRIP = 20;
export const ROW = 16;
const MARGIN = 6;
/** So many of the busiest tracks are open at first. */
const OPEN_AT_FIRST = 12;

/** @typedef {{id: number, top: number, bottom: number, rows: number, isOpen: boolean}} Lane */

/** `headings` has the top of each process. */
export const layout = { lanes: /** @type {Lane[]} */ ([]), headings: /** @type {number[]} */ ([]) };

/** Those that have labels. @type {typeof status.processes | null} */
let labelled = null;
/** The ids of the tracks that are open. @type {Set<number>} */
let open = new Set();

/** @param {TrackName[]} tracks */
const isAnyOpen = (tracks) => tracks.some(({ id }) => open.has(id));

/** @param {TrackName[]} tracks */
function toggle(tracks) {
  const [ids, isOpen] = [tracks.map(({ id }) => id), !isAnyOpen(tracks)];
  const changed = (/** @type {number[]} */ list, /** @type {boolean} */ hasThem) =>
    [...list.filter((id) => !ids.includes(id)), ...(hasThem ? ids : [])];
  choose({ opened: changed(state.opened, isOpen), closed: changed(state.closed, !isOpen) });
}

/** @param {string} className @param {string} name @param {TrackName[]} tracks */
function label(className, name, tracks) {
  const title = `${name}: ${counted(tracks.reduce((sum, { calls }) => sum + calls, 0), "call")}`;
  return make("div", { className }, [make("button", { title, onclick: () => toggle(tracks) }, [name])]);
}

/** @param {Record<number, number>} depths How many rows each track has in the window. */
export function layOut(depths) {
  const all = status.processes.flatMap(({ tracks }) => tracks);
  const busiest = all.toSorted((a, b) => b.calls - a.calls).slice(0, OPEN_AT_FIRST).map(({ id }) => id);
  open = new Set([...busiest, ...state.opened].filter((id) => !state.closed.includes(id)));

  const labels = byId("labels");
  if (status.processes !== labelled && JSON.stringify(status.processes) !== JSON.stringify(labelled)) {
    fill(labels, status.processes.flatMap(({ name, tracks }) => [
      label("process", name, tracks),
      ...tracks.map((track) => label("track", track.name, [track])),
    ]));
  }
  labelled = status.processes;

  let [top, index] = [0, 0];
  const place = (/** @type {number} */ height, /** @type {boolean} */ isOpen) => {
    const element = /** @type {HTMLElement} */ (labels.children[index++]);
    element.style.height = `${height}px`;
    if (element.children[0].ariaExpanded !== String(isOpen)) element.children[0].ariaExpanded = String(isOpen);
    top += height;
  };
  Object.assign(layout, { lanes: [], headings: [] });
  for (const { tracks } of status.processes) {
    layout.headings.push(top);
    place(HEADING, isAnyOpen(tracks));
    for (const { id } of tracks) {
      const rows = open.has(id) ? depths[id] ?? 0 : 0;
      const height = STRIP + (rows === 0 ? 0 : rows * ROW + MARGIN);
      layout.lanes.push({ id, top, bottom: top + height, rows, isOpen: open.has(id) });
      place(height, open.has(id));
    }
  }
}

/** @param {number} y From the top of all tracks. */
export const laneAt = (y) => layout.lanes.find(({ top, bottom }) => top <= y && y < bottom);
