// What every page uses. Names from a model reach the page only as text nodes and attribute values, never as markup.

const $ = (selector, within = document) => within.querySelector(selector);
const data = JSON.parse($("#data").textContent);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const whole = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const lines = (...texts) => texts.filter(Boolean).join("\n");
// JSON has no infinity, so 1e308 stands for it.
const decibels = (value) => (Math.abs(value) >= 1e308 ? `${value < 0 ? "-" : ""}\u221e` : (value?.toFixed(1) ?? "-"));
const percent = (share) => (share === null ? "-" : share > 0 && share < 0.0005 ? "<0.1" : (100 * share).toFixed(1));

function number(value) {
  if (value === null || Number.isNaN(value)) return "-";
  const rounded = Number(value.toPrecision(4));
  return rounded && (Math.abs(rounded) >= 1e6 || Math.abs(rounded) < 1e-3) ? rounded.toExponential() : String(rounded);
}

// Everything that the reader chose is kept in the address, after the #, so that reloading, Back and links work.
const address = {
  listeners: [],
  get: (name) => new URLSearchParams(location.hash.slice(1)).get(name) ?? "",

  with(changes) {
    const entries = { ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))), ...changes };
    const query = new URLSearchParams(Object.entries(entries).filter(([, value]) => value));
    return `#${query}`.replace(/%(5B|5D|2C|2F)/g, decodeURIComponent); // [ ] , / are harmless, and easier to read.
  },

  // With `replace`, the change makes no step for Back.
  set(changes, { replace = false } = {}) {
    const hash = address.with(changes);
    if (hash !== (location.hash || "#")) history[replace ? "replaceState" : "pushState"](null, "", hash);
    address.notify();
  },

  notify: () => address.listeners.forEach((listener) => listener()),
};
addEventListener("hashchange", address.notify);

// Scroll the page, if need be, so that the reader sees the start of what a click has opened.
function bringIntoView(target) {
  const { top, height } = target.getBoundingClientRect();
  const hiddenBelow = top + Math.min(height, 300) - innerHeight;
  if (top >= 0 && hiddenBelow <= 0) return;
  scrollBy(0, top < 0 ? top : hiddenBelow);
  pageMoved = true;
}

// Once a click has scrolled the page, the rest of a double click would land on something that was not aimed at.
let pageMoved = false;
for (const type of ["mousedown", "click"]) {
  const guard = (event) => {
    if (event.detail < 2) pageMoved = false;
    if (!pageMoved) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener(type, guard, { capture: true });
}

// Whether a click is meant for the page, rather than for the browser to open a link in another tab or window.
const isPlain = (event) => !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);

// Where a key moves in a list of `count` things, or undefined if it is not such a key.
function stepByKey(event, position, count, [back, forward]) {
  const steps = { [back]: -1, [forward]: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
  if (!isPlain(event) || !(event.key in steps)) return undefined;
  event.preventDefault();
  return Math.max(0, Math.min(count - 1, position + steps[event.key]));
}
