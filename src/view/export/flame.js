// Zoom and search for a flame graph. Names are only ever read and written as text.
const byId = (id) => document.getElementById(id);
const frames = Array.from(document.querySelectorAll(".frame"), (node) => {
  const [title, rect, label] = node.children;
  const { start, width, depth } = node.dataset;
  const name = title.textContent.slice(0, title.textContent.lastIndexOf(" ("));
  return { node, rect, label, name, title: title.textContent, start: +start, width: +width, depth: +depth };
});

function zoom(target) {
  for (const frame of frames) {
    const from = Math.max(frame.start - target.start, 0);
    const to = Math.min(frame.start + frame.width - target.start, target.width);
    const [x, pixels] = [from, Math.max(to - from, 0)].map((count) => (WIDTH * count) / target.width);
    frame.node.style.display = pixels > 0 ? "" : "none";
    frame.node.style.opacity = frame.depth < target.depth ? 0.5 : 1;
    frame.rect.setAttribute("x", x);
    frame.rect.setAttribute("width", pixels);
    frame.label.setAttribute("x", x + 3);
    frame.label.textContent = frame.name.slice(0, Math.max(pixels / CHARACTER - 0.5, 0));
  }
  byId("reset").setAttribute("visibility", target.depth > 0 ? "visible" : "hidden");
}

function search() {
  const text = prompt("Search for a name or a regular expression") ?? "";
  let pattern = null;
  try {
    pattern = new RegExp(text);
  } catch {
    // It is searched for as it stands.
  }
  let [matched, counted] = [0, 0];
  for (const frame of frames) {
    const isMatch = text !== "" && (frame.name.includes(text) || (pattern?.test(frame.name) ?? false));
    frame.node.classList.toggle("match", isMatch);
    // A match on top of another has been counted with it.
    if (isMatch && frame.start >= counted) {
      [matched, counted] = [matched + frame.width, frame.start + frame.width];
    }
  }
  byId("matched").textContent = text === "" ? "" : `Matched: ${((100 * matched) / frames[0].width).toFixed(1)}%`;
}

for (const frame of frames) {
  frame.node.addEventListener("click", () => zoom(frame));
  frame.node.addEventListener("mouseover", () => (byId("details").textContent = frame.title));
}
byId("reset").addEventListener("click", () => zoom(frames[0]));
byId("search").addEventListener("click", search);
window.addEventListener("keydown", (event) => {
  if (event.key === "/" || (event.key === "f" && event.ctrlKey)) {
    event.preventDefault();
    search();
  } else if (event.key === "Escape") {
    zoom(frames[0]);
  }
});
