// The top of the page: what was traced, how far the first pass is, the crash or the hit, and the theme.

import { goToCall } from "./call.js";
import { button, byId, fill, make } from "./dom.js";
import { showProgress, status } from "./server.js";
import { choose } from "./state.js";
import { around, refreshTimeline } from "./timeline.js";

/** @type {Record<string, string>} */
const STAGES = {
  "decoding": "Decoding",
  "finding-callers": "Finding callers",
  "decoding-again": "Decoding calls",
  "summing": "Adding up",
};

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  const chosen = localStorage.getItem("theme");
  document.documentElement.classList.toggle("dark", chosen ? chosen === "dark" : prefersDark.matches);
  refreshTimeline();
}

export function toggleTheme() {
  localStorage.setItem("theme", document.documentElement.classList.contains("dark") ? "light" : "dark");
  applyTheme();
}

export const showKeys = () => /** @type {HTMLDialogElement} */ (byId("keys")).showModal();

export function refreshHeader() {
  const { target, caveat, stage, problem, marks } = status;
  document.title = `${target} – ptscope`;
  Object.assign(byId("target"), { textContent: target, title: target });
  byId("caveat").textContent = caveat;
  Object.assign(byId("problem"), { textContent: problem, hidden: problem === null });
  fill(byId("stage"), stage in STAGES ? [STAGES[stage], showProgress(make("progress"))] : []);
  fill(byId("marks"), marks.map(({ kind, text, from, to, call }) => {
    const goThere = () => {
      choose({ window: around(from, to) });
      if (call) goToCall(call, "call");
    };
    return Object.assign(button(`Go to the ${kind}: ${text}`, goThere, text), { className: kind });
  }));
}

export function listenToHeader() {
  byId("whole").onclick = () => choose({ window: null });
  byId("theme").onclick = toggleTheme;
  byId("show-keys").onclick = showKeys;
  prefersDark.addEventListener("change", applyTheme);
  applyTheme();
}
