// Finds a function by a part of its name.

import { byId, faint, make } from "./dom.js";
import { counted } from "./format.js";
import { Pane, ask } from "./server.js";
import { choose } from "./state.js";

/** @import { Match } from "./server.js" */

const text = /** @type {HTMLInputElement} */ (byId("search-text"));
const matches = new Pane(byId("matches"));

function close() {
  matches.element.hidden = true;
  if (document.activeElement instanceof HTMLElement) document.activeElement.blur();
}

/** @param {Match | undefined} match */
function take(match) {
  if (!match?.name) return;
  close();
  choose({ name: match.name, tab: "function" });
}

/** @param {Match} match */
function choice(match) {
  const facts = `${match.space === "user" ? "" : `${match.space}, `}${counted(match.calls ?? 0, "call")}`;
  return make("button", { onclick: () => take(match), title: match.name ?? "" }, [make("span", {}, [match.label]), faint(facts)]);
}

function search() {
  matches.element.hidden = false;
  matches.show(text.value, "Waiting for the first pass", async (signal) => {
    const found = await ask("search", { text: text.value }, signal);
    return found.length > 0 ? found.map(choice) : [make("p", { className: "faint" }, ["No function with such a name has run."])];
  });
}

/** @param {KeyboardEvent} event */
async function keyDown(event) {
  const stops = [text, ...matches.element.querySelectorAll("button")];
  const index = stops.findIndex((stop) => stop === event.target);
  if (event.key === "ArrowDown" || event.key === "ArrowUp") {
    event.preventDefault();
    stops[index + (event.key === "ArrowDown" ? 1 : -1)]?.focus();
  } else if (event.key === "Escape") {
    close();
  } else if (event.key === "Enter" && index === 0) {
    take((await ask("search", { text: text.value }).catch(() => []))[0]);
  }
}

export function listenToSearch() {
  text.addEventListener("input", search);
  text.addEventListener("focus", () => {
    text.select();
    search();
  });
  byId("search").addEventListener("keydown", keyDown);
  addEventListener("pointerdown", ({ target }) => {
    if (!byId("search").contains(/** @type {Node} */ (target))) matches.element.hidden = true;
  });
}
