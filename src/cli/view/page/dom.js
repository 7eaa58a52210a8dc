// Makes elements. Every string becomes a text node, so no name or source from a recording is ever read as markup.

/** @typedef {Node | string | null | undefined | false} Child */

/** @param {Child[]} children */
const present = (children) => /** @type {(Node | string)[]} */ (children.filter(Boolean));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {Child[]} children
 */
export function make(tag, properties = {}, children = []) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of present(children)) element.append(child);
  return element;
}

/** @param {HTMLElement} element @param {Child[]} children */
export const fill = (element, children) => element.replaceChildren(...present(children));

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} text @param {() => void} onclick */
export const button = (text, onclick, title = "") => make("button", { onclick, title }, [text]);

/** @param {string} text @param {() => void} onclick */
export function link(text, onclick, title = "") {
  /** @param {KeyboardEvent} event */
  const onkeydown = (event) => { if (event.key === "Enter") onclick(); };
  return make("a", { onclick, onkeydown, title, tabIndex: 0, role: "link" }, [text]);
}

/** @param {Child[]} children */
export const row = (children) => make("div", { className: "row" }, children);

/** @param {string} text */
export const faint = (text) => make("span", { className: "faint" }, [text]);

/** A cell with a bar behind its text. @param {string} text @param {number} share */
export function barCell(text, share, className = "count") {
  const cell = make("td", { className }, [text]);
  cell.style.setProperty("--share", `${share > 0 ? Math.max(100 * share, 2) : 0}%`);
  return cell;
}

/** @param {string} name A custom property of the style sheet. */
export const styleValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

/** Gives a canvas the pixels of its size on the screen, and clears it. @param {HTMLCanvasElement} canvas */
export function freshContext(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * devicePixelRatio));
  // Each new size takes new memory, which is freed only much later.
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  context.font = "11px system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}

/** No lines hide it. @param {string[]} lines @param {{clientX: number, clientY: number}} pointer */
export function showTooltip(lines, { clientX, clientY } = { clientX: 0, clientY: 0 }) {
  const tooltip = byId("tooltip");
  fill(tooltip, lines.map((line) => make("div", {}, [line])));
  tooltip.hidden = lines.length === 0;
  tooltip.style.left = "0";
  const { offsetWidth, offsetHeight } = tooltip;
  tooltip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - offsetWidth - 4))}px`;
  tooltip.style.top = `${clientY + 18 + offsetHeight < innerHeight ? clientY + 18 : clientY - offsetHeight - 8}px`;
}
