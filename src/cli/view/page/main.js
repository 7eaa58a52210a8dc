// Wires the parts of the page to the state and to the server's status.

import { refreshCall } from "./call.js";
import { byId } from "./dom.js";
import { refreshFunction } from "./function.js";
import { listenToHeader, refreshHeader } from "./header.js";
import { listenToInput } from "./input.js";
import { listenToSearch } from "./search.js";
import { status, watchStatus } from "./server.js";
import { refreshSpan } from "./span.js";
import { choose, onChange, state } from "./state.js";
import { refreshTimeline } from "./timeline.js";

const TABS = ["span", "call", "function"];

function refresh() {
  for (const tab of TABS) {
    byId(`${tab}-tab`).ariaSelected = String(tab === state.tab);
    byId(`${tab}-panel`).hidden = tab !== state.tab;
  }
  refreshTimeline();
  refreshSpan();
  refreshCall();
  // Its plot needs the extent of the whole run.
  if (status.stage === "complete") refreshFunction();
}

for (const tab of TABS) byId(`${tab}-tab`).onclick = () => choose({ tab });
listenToHeader();
listenToInput();
listenToSearch();
onChange(refresh);
watchStatus(() => {
  refreshHeader();
  refresh();
});
