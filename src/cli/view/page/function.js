// The panel of one function: how long its calls take, and why the slowest is slow.

import { goToCall, stepButtons } from "./call.js";
import { barCell, button, byId, faint, freshContext, make, row, showTooltip, styleValue } from "./dom.js";
import { callDuration, count, counted, duration } from "./format.js";
import { Pane, ask, status } from "./server.js";
import { state } from "./state.js";
import { wholeRun } from "./timeline.js";

/** @import { Durations, Point } from "./server.js" */

/** An explanation takes several times as long as the durations. It is asked for unbidden if those took less than this. */
const QUICK_MILLISECONDS = 700;
const AXIS_WIDTH = 52;
const NEAR_PIXELS = 12;

const [durations, explanation] = ["durations", "explanation"].map((id) => new Pane(byId(id)));

/** @param {Point[]} points */
const longestOf = (points) => points.reduce((a, b) => (b.duration_ns > a.duration_ns ? b : a));

/** @param {Durations} answer */
function histogramOf({ histogram, points }) {
  const most = Math.max(...histogram.map(({ calls }) => calls));
  const rows = histogram.map(({ from_ns, to_ns, calls }) => {
    const within = points.filter(({ is_timed, duration_ns }) => is_timed && from_ns <= duration_ns && duration_ns < to_ns);
    const onclick = () => within.length > 0 && goToCall(longestOf(within).call);
    const range = from_ns === 0 ? callDuration(0, status.resolution_ns) : `${duration(from_ns)} to ${duration(to_ns)}`;
    const cells = [make("td", {}, [range]), make("td", {}, [count(calls)]), barCell("", calls / most, "")];
    return make("tr", { onclick, title: "Go to the longest of these" }, cells);
  });
  return make("div", {}, [make("table", { id: "histogram" }, [make("tbody", {}, rows)])]);
}

/** Durations on a logarithmic scale, over the time of the whole run. @param {Point[]} points */
function scatterOf(points) {
  const canvas = make("canvas", { id: "scatter", ariaLabel: "The durations of the calls over time" });
  const log = (/** @type {Point} */ { duration_ns }) => Math.log10(Math.max(duration_ns, (status.resolution_ns ?? 2) / 2));
  const lowest = Math.floor(points.reduce((least, point) => Math.min(least, log(point)), Infinity));
  const highest = Math.max(Math.ceil(log(longestOf(points))), lowest + 1);
  const yOf = (/** @type {number} */ power) => 8 + (canvas.clientHeight - 30) * (highest - power) / (highest - lowest);
  const placeOf = (/** @type {Point} */ point) => {
    const [from, to] = wholeRun();
    return [AXIS_WIDTH + (canvas.clientWidth - AXIS_WIDTH - 6) * ((point.call.start ?? 0) - from) / (to - from), yOf(log(point))];
  };
  const draw = () => {
    const context = freshContext(canvas);
    const [line, text, accent, alarm] = ["--line", "--faint", "--accent", "--alarm"].map(styleValue);
    for (let power = lowest; power <= highest; power++) {
      context.fillStyle = line;
      context.fillRect(AXIS_WIDTH, yOf(power), canvas.clientWidth, 1);
      context.fillStyle = text;
      context.fillText(duration(10 ** power), 0, yOf(power));
    }
    context.fillText("when each call began, over the whole run", AXIS_WIDTH, canvas.clientHeight - 8);
    for (const point of points) {
      const [x, y] = placeOf(point);
      context.fillStyle = point.is_timed ? accent : alarm;
      context.globalAlpha = Math.min(0.6 + Math.log10(point.calls) / 5, 1);
      const radius = points.length > 500 ? 1.5 : 2.5;
      context.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
    }
  };
  const nearest = (/** @type {MouseEvent} */ { offsetX, offsetY }) => {
    const distances = points.map(placeOf).map(([x, y]) => Math.hypot(x - offsetX, y - offsetY));
    return points[distances.indexOf(distances.reduce((a, b) => Math.min(a, b), NEAR_PIXELS))];
  };
  canvas.onpointermove = (event) => {
    const point = nearest(event);
    const length = point && (point.is_timed ? callDuration(point.duration_ns, status.resolution_ns) : `at least ${duration(point.duration_ns)}`);
    showTooltip(point ? [length, ...(point.calls > 1 ? [`the longest of ${counted(point.calls, "call")} like it`] : [])] : [], event);
  };
  canvas.onpointerleave = () => showTooltip([]);
  canvas.onclick = (event) => nearest(event) && goToCall(nearest(event).call);
  new ResizeObserver(draw).observe(canvas);
  return canvas;
}

/** @param {string} name */
function explain(name) {
  explanation.show(name, "Comparing its calls", async (signal) => {
    const { text, slowest, typical } = await ask("explain", { name }, signal);
    return [
      row([
        make("h3", {}, ["The slowest call beside a typical one"]),
        button("Go to the slowest", () => goToCall(slowest)),
        typical && button("Go to the typical one", () => goToCall(typical)),
      ]),
      make("pre", {}, [text]),
    ];
  });
}

/** @param {string} name */
const offerToExplain = (name) => explanation.put([
  row([button("Set the slowest call beside a typical one", () => explain(name)), faint("That follows every call of the run.")]),
]);

export function refreshFunction() {
  const { name } = state;
  byId("function-tab").textContent = name ? `Function ${name}` : "Function";
  if (state.tab !== "function") {
    if (explanation.pending) offerToExplain(name);
    return durations.rest();
  }
  if (name === "") {
    explanation.put([]);
    return durations.put([make("p", { className: "faint" }, ["Find a function with / or click on one in the table, for all of its calls."])]);
  }
  durations.show(name, "Timing its calls", async (signal) => {
    explanation.put([]);
    const start = performance.now();
    const answer = await ask("function", { name }, signal);
    const hasCalls = answer.points.length > 0;
    if (hasCalls) (performance.now() - start < QUICK_MILLISECONDS ? explain : offerToExplain)(name);
    return [
      hasCalls && row([...stepButtons(), button("Slowest", () => goToCall(longestOf(answer.points).call))]),
      make("pre", {}, [answer.summaries.join("\n\n")]),
      hasCalls && make("div", { id: "plots" }, [histogramOf(answer), scatterOf(answer.points)]),
    ];
  });
}
