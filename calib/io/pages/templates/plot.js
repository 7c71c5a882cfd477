// Bar plots in SVG. Their colours come from the style sheet.

const SIDE = 1000; // Of the square that is drawn in, and then stretched to fit.

// About `count` round numbers from low to high, at least `least` apart.
function roundTicks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  if (!(rough > 0)) return [low];
  const step = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// A vertical axis scales values, and offers ticks between two of them.
const linearAxis = { scale: (value) => value, ticks: (low, high) => roundTicks(low, high, 5), format: number };
const shareAxis = { ...linearAxis, ticks: (low, high) => roundTicks(low, high, 3), format: (share) => `${number(100 * share)}%` };

// Linear within `reach` of zero and logarithmic beyond, on both sides.
function logarithmicAxis(reach, format = number) {
  function ticks(low, high) {
    const decades = (end) => Math.max(0, Math.floor(Math.log10(Math.max(end, reach) / reach)));
    const every = Math.ceil((decades(-low) + decades(high) + 1) / 7);
    const side = (end) => Array.from({ length: decades(end) / every }, (_, i) => reach * 10 ** (every * (i + 1)));
    return [...side(-low).map((tick) => -tick), 0, ...side(high)].filter((tick) => tick >= low && tick <= high);
  }
  return { scale: (value) => Math.asinh(value / reach), ticks, format };
}

// A horizontal axis for `count` things, numbered from 0, with a bar for each `group` of them.
function countingAxis(count, group = 1) {
  return { low: -0.5, high: count - 0.5, start: -0.5, width: group, ticks: roundTicks(0, count - 1, 6, 1), format: whole };
}

// Draw in `box`, replacing what it held. Bar i lies at x.start + i * x.width.
//   layers:   by class name, each bar's [low, high]; null for no bar; or true for a bar of the full height
//   describe: the text for bar i, under the pointer or the arrow keys
//   choose:   optional; called with i on a click or Enter
// Returns a function that outlines bar i, or none for -1.
function drawPlot(box, { x, y = linearAxis, layers, describe, choose }) {
  const bars = Object.values(layers);
  const count = bars[0].length;
  const ends = bars.flat(2).filter(Number.isFinite);
  const [low, high] = [Math.min, Math.max].map((extreme) => ends.reduce((a, b) => extreme(a, b), 0));
  const across = (value) => (value - x.low) / (x.high - x.low);
  const down = (value) => (y.scale(high) - y.scale(value)) / (y.scale(high) - y.scale(low) || 1);
  const drawn = (share) => Number((SIDE * share).toFixed(2));

  function rectangle(span, i) {
    if (!span) return "";
    const [left, right] = [i, i + 1].map((edge) => drawn(Math.min(1, across(x.start + edge * x.width))));
    const [bottom, top] = span === true ? [SIDE, 0] : span.map((end) => drawn(down(end)));
    return `M${left} ${bottom}V${top}H${right}V${bottom}Z`;
  }
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  svg.setAttribute("viewBox", `0 0 ${SIDE} ${SIDE}`);
  svg.setAttribute("preserveAspectRatio", "none");
  function path(name, outline) {
    const made = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    made.setAttribute("class", name);
    made.setAttribute("d", outline);
    return made;
  }
  const yTicks = y.ticks(low, high);
  path("grid", yTicks.map((tick) => `M0 ${drawn(down(tick))}H${SIDE}`).join(""));
  for (const [name, spans] of Object.entries(layers)) path(name, spans.map(rectangle).join(""));
  const [marker, cursor] = [path("marker", ""), path("cursor", "")];
  const label = (className, text, style) => element("span", { className, style, ariaHidden: "true" }, text);
  const readout = element("output");
  box.replaceChildren(
    svg,
    ...x.ticks.map((tick) => label("x", x.format(tick), `left: ${100 * across(tick)}%`)),
    ...yTicks.map((tick) => label("y", y.format(tick), `top: ${100 * down(tick)}%`)),
    readout,
  );

  const heightOf = (i) => Math.max(...bars.map(({ [i]: span }) => (span === true ? 2 : span ? down(span[0]) - down(span[1]) : -1)));
  // Where several bars share the pixels under the pointer, the tallest is the one that can be seen.
  function barUnder({ clientX }) {
    const { left, width } = box.getBoundingClientRect();
    const barAt = (pixel) => Math.floor((x.low + ((pixel - left) / width) * (x.high - x.low) - x.start) / x.width);
    const slack = width / count < 2 ? 1.5 : 0;
    let tallest = barAt(clientX);
    for (let i = barAt(clientX - slack); i <= barAt(clientX + slack); i++) if (heightOf(i) > heightOf(tallest)) tallest = i;
    return tallest >= 0 && tallest < count ? tallest : -1;
  }
  let [pointed, marked] = [-1, -1];
  const canChoose = () => Boolean(choose) && heightOf(pointed) >= 0;
  function point(i) {
    pointed = i;
    cursor.setAttribute("d", rectangle(i >= 0, i));
    readout.textContent = i < 0 ? "" : describe(i);
    readout.style = across(x.start + i * x.width) < 0.5 ? "right: 0" : "left: 0";
    box.classList.toggle("choosing", canChoose());
  }
  box.onpointermove = (event) => point(barUnder(event));
  box.onpointerleave = box.onblur = () => point(-1);
  box.onclick = (event) => {
    point(barUnder(event));
    if (canChoose()) choose(pointed);
  };
  box.onkeydown = (event) => {
    const next = stepByKey(event, pointed < 0 ? marked : pointed, count, ["ArrowLeft", "ArrowRight"]);
    if (next !== undefined && count) point(next);
    if (event.key === "Enter" && canChoose()) choose(pointed);
  };
  return (i) => marker.setAttribute("d", rectangle((marked = i) >= 0, i));
}
