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

let labelled = "";

/** @param {TrackName[]} tracks @param {boolean} isOpen */
function setOpen(tracks, isOpen) {
  const ids = tracks.map(({ id }) => id);
  const changed = (/** @type {number[]} */ list, /** @type {boolean} */ hasThem) =>
    [...list.filter((id) => !ids.includes(id)), ...(hasThem ? ids : [])];
  choose({ opened: changed(state.opened, isOpen), closed: changed(state.closed, !isOpen) });
}

/** @param {string} className @param {string} name @param {TrackName[]} tracks @param {boolean} isOpen */
function label(className, name, tracks, isOpen) {
  const title = `${name}: ${counted(tracks.reduce((sum, { calls }) => sum + calls, 0), "call")}`;
  const onclick = () => setOpen(tracks, !isOpen);
  return make("div", { className }, [make("button", { title, onclick, ariaExpanded: String(isOpen) }, [name])]);
}

/** @param {Record<number, number>} depths How many rows each track has in the window. */
export function layOut(depths) {
  const all = status.processes.flatMap(({ tracks }) => tracks);
  const busiest = all.toSorted((a, b) => b.calls - a.calls).slice(0, OPEN_AT_FIRST).map(({ id }) => id);
  const open = new Set([...busiest, ...state.opened].filter((id) => !state.closed.includes(id)));

  const labels = byId("labels");
  const subject = JSON.stringify([status.processes, [...open]]);
  if (subject !== labelled) {
    labelled = subject;
    fill(labels, status.processes.flatMap(({ name, tracks }) => [
      label("process", name, tracks, tracks.some(({ id }) => open.has(id))),
      ...tracks.map((track) => label("track", track.name, [track], open.has(track.id))),
    ]));
  }

  let [top, index] = [0, 0];
  const place = (/** @type {number} */ height) => {
    /** @type {HTMLElement} */ (labels.children[index++]).style.height = `${height}px`;
    top += height;
  };
  Object.assign(layout, { lanes: [], headings: [] });
  for (const { tracks } of status.processes) {
    layout.headings.push(top);
    place(HEADING);
    for (const { id } of tracks) {
      const rows = open.has(id) ? depths[id] ?? 0 : 0;
      const height = STRIP + (rows === 0 ? 0 : rows * ROW + MARGIN);
      layout.lanes.push({ id, top, bottom: top + height, rows, isOpen: open.has(id) });
      place(height);
    }
  }
}

/** @param {number} y From the top of all tracks. */
export const laneAt = (y) => layout.lanes.find(({ top, bottom }) => top <= y && y < bottom);
