// A flame graph of elements, so that its names can be read, searched and copied.

import { faint, make, row } from "./dom.js";
import { hue } from "./format.js";
import { choose, state } from "./state.js";

/** @import { Flame } from "./server.js" */

const ROW = 17;
/** @type {Record<string, string>} */
const WEIGHTS = { instructions: "Instructions", cpu: "Time on a CPU", elapsed: "Elapsed time" };

/** @param {Flame} flame */
export function flameGraph({ weights, bars }) {
  const stacks = make("div", { id: "stacks" }, bars.map(({ index, depth, left, width, label, amount, name, space }) => {
    /** @param {MouseEvent} event */
    const onclick = ({ shiftKey }) => choose(shiftKey && name ? { name, tab: "function" } : { focus: index });
    const bar = make("a", { title: `${label}\n${amount}`, onclick }, [width > 0.02 && label]);
    const background = name && space ? `hsl(${hue(name, space)} var(--saturation) var(--lightness))` : "var(--line)";
    Object.assign(bar.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `${depth * ROW}px`, background });
    return bar;
  }));
  stacks.style.height = `${ROW * bars.reduce((rows, { depth }) => Math.max(rows, depth + 1), 0)}px`;
  const choices = weights.map((weight) => make("button", {
    onclick: () => choose({ weight, focus: 0 }),
    ariaPressed: String(weight === state.weight),
  }, [WEIGHTS[weight]]));
  return bars.length === 0 ? [] : [row([...choices, faint("Click zooms; with Shift, it shows the calls.")]), stacks];
}
