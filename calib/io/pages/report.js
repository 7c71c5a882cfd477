"use strict";
// Names from the model reach the page only as text nodes and on a canvas.

const FILL = "#7fa6cf";
const LINES = ["#222222", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#0044aa", "#8c564b"];
const MARK = "#d55e00";
const PAGE = 200;

const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const tensors = data.tensors.map((values, row) => {
  const tensor = Object.fromEntries(data.columns.map((column, i) => [column, values[i]]));
  const text = [tensor.key, tensor.name, tensor.operator].join("\n").toLowerCase();
  return { ...tensor, row, text, nonfinite: tensor.nan_count + tensor.inf_count };
});
const view = { column: "row", direction: 1, listed: tensors, start: 0, selected: null };

const whole = (count) => count.toLocaleString("en");
const compact = (count) => count.toLocaleString("en", { notation: "compact" });

function number(value) {
  if (value === null || Number.isNaN(value)) return "-";
  const rounded = Number(value.toPrecision(4));
  return rounded && (Math.abs(rounded) >= 1e6 || Math.abs(rounded) < 1e-3) ? rounded.toExponential() : String(rounded);
}

function unpack(text) {
  return Array.from(new Float32Array(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer));
}

function pairs(text) {
  const values = unpack(text);
  return Array.from({ length: values.length / 2 }, (_, i) => values.slice(2 * i, 2 * i + 2));
}

// Charts

Object.assign(Chart.defaults, { animation: false, maintainAspectRatio: false });
Object.assign(Chart.defaults.interaction, { mode: "nearest", axis: "x", intersect: false });
Object.assign(Chart.defaults.datasets.bar, { barPercentage: 1, categoryPercentage: 1 });
Chart.defaults.font.size = 11;
Chart.defaults.plugins.legend.display = false;
Chart.defaults.plugins.tooltip.displayColors = false;

function draw(canvas, points, { x, y, title, label, lines = [], onClick, plugins }) {
  Chart.getChart(canvas)?.destroy();
  // An outlier must stay visible when its bar is thinner than a pixel.
  const bars = { data: points, backgroundColor: FILL, minBarLength: 1, inflateAmount: 0.6, order: 1 };
  const callbacks = { title: ([item]) => title(item.raw), label: (item) => label(item.raw) };
  return new Chart(canvas, {
    type: "bar",
    plugins,
    data: { datasets: [bars, ...lines] },
    options: {
      onClick,
      scales: { x: { type: "linear", offset: false, grid: { display: false, offset: false }, ...x }, y },
      plugins: { tooltip: { callbacks, filter: (item) => item.datasetIndex === 0 } },
    },
  });
}

// A bar from min to max for each `group` of `count` things.
function drawBands(canvas, extremes, { count, group = 1, title, scale = (value) => value, y, ...rest }) {
  const points = extremes.map((ends, i) => ({ i, ends, x: i * group + (group - 1) / 2, y: ends.map(scale) }));
  const callback = (value) => (Number.isInteger(value) ? whole(value) : null);
  return draw(canvas, points.filter((point) => !Number.isNaN(point.ends[0])), {
    x: { min: -0.5, max: count - 0.5, ticks: { callback, precision: 0, includeBounds: false, maxRotation: 0 } },
    y: y ?? { ticks: { callback: number, maxTicksLimit: 6 } },
    title: (point) => title(point.i, Math.min(group, count - point.i * group)),
    label: (point) => point.ends.map(number).join(" to "),
    ...rest,
  });
}

function markSelected({ ctx, chartArea, scales }) {
  if (!view.selected) return;
  ctx.fillStyle = MARK;
  ctx.fillRect(scales.x.getPixelForValue(view.selected.row) - 0.75, chartArea.top, 1.5, chartArea.height);
}

function drawNetwork() {
  const reach = data.linearReach;
  const scale = (value) => (reach ? Math.asinh(value / reach) : value);
  const decades = Array.from({ length: 80 }, (_, i) => scale(reach * 10 ** (i + 1)));
  const ticks = [...decades.map((tick) => -tick).reverse(), 0, ...decades];
  const logarithmic = {
    afterBuildTicks(axis) {
      axis.ticks = ticks.filter((tick) => tick >= axis.min && tick <= axis.max).map((value) => ({ value }));
    },
    ticks: { callback: (value) => number(Math.sinh(value) * reach), autoSkipPadding: 0 },
    bounds: "data",
  };
  drawBands($("#network"), pairs(data.network), {
    count: tensors.length,
    title: (row) => tensors[row].name,
    scale,
    y: reach && logarithmic,
    onClick: (_, [item]) => item && reveal(tensors[item.element.$context.raw.i]),
    plugins: [{ afterDatasetsDraw: markSelected }],
  });
}

function drawHistogram(canvas, packed, ranges) {
  const [low, high, ...heights] = unpack(packed);
  const width = (high - low) / heights.length;
  // Methods often agree, so each has a line of its own in the third of the height above the bars.
  const tallest = Math.max(...heights);
  const top = (2 * tallest) ** 1.55;
  const lines = Object.values(ranges).map((ends, i) => ({
    type: "line",
    data: ends.map((x) => ({ x, y: 0.5 * (2 * top) ** (0.97 - 0.045 * i) })),
    borderColor: LINES[i % LINES.length],
    borderWidth: 2,
    pointStyle: "line",
    pointRotation: 90,
    pointRadius: 3,
  }));
  const ends = [low, high, ...Object.values(ranges).flat()];
  const ticks = { callback: number, includeBounds: false, maxRotation: 0 };
  const decades = Array.from({ length: Math.log10(tallest) + 1 }, (_, i) => ({ value: 10 ** i }));
  draw(canvas, heights.map((y, i) => ({ x: low + (i + 0.5) * width, y: y || null })), {
    x: { min: Math.min(...ends) - width, max: Math.max(...ends) + width, ticks },
    y: { type: "logarithmic", min: 0.5, max: top, afterBuildTicks: (axis) => (axis.ticks = decades), ticks: { callback: compact } },
    title: (bar) => `${number(bar.x - width / 2)} to ${number(bar.x + width / 2)}`,
    label: (bar) => `${whole(bar.y ?? 0)} values`,
    lines,
  });
}

// The selected tensor

function figure(id, present, caption, drawOn) {
  $(id).hidden = !present;
  $(`${id} figcaption`).textContent = caption;
  if (present) drawOn($(`${id} canvas`));
}

function select(tensor) {
  view.selected = tensor;
  Chart.getChart($("#network")).draw();
  highlight(tensor);
  const { histogram, ranges: packed = "", channels, channelGroup, samples, fill } = data.plots[tensor.row];
  const ranges = Object.fromEntries(pairs(packed).map((ends, i) => [data.methods[i], ends]));
  const held = tensor.min === null ? "no finite values" : `${number(tensor.min)} to ${number(tensor.max)}`;
  const facts = [
    tensor.key,
    tensor.operator,
    tensor.element_type,
    tensor.constant && "constant",
    held,
    tensor.count && `${whole(tensor.count)} values`,
    tensor.nan_count && `${whole(tensor.nan_count)} NaN`,
    tensor.inf_count && `${whole(tensor.inf_count)} Inf`,
    fill && "mask's fill not plotted",
  ];
  $("#name").textContent = tensor.name;
  $("#facts").textContent = facts.filter(Boolean).map((fact) => fact.replaceAll(" ", "\u00a0")).join(" \u00b7 ");
  $("#methods").replaceChildren(
    ...Object.entries(ranges).map(([method, ends], i) => {
      const item = document.createElement("li");
      item.textContent = `${method}: ${ends.map(number).join(" to ")}`;
      item.style.setProperty("--colour", LINES[i % LINES.length]);
      return item;
    }),
  );
  const each = (noun, group) => (group > 1 ? `Range of every ${whole(group)} ${noun}s` : `Range of each ${noun}`);
  const more = (size) => (size > 1 ? ` and the next ${whole(size - 1)}` : "");
  figure("#histogram", histogram, "Histogram (log scale), and each method's range", (canvas) => drawHistogram(canvas, histogram, ranges));
  figure("#channels", channels, each("channel", channelGroup), (canvas) => {
    const title = (i, size) => `channel ${i * channelGroup}${more(size)}`;
    drawBands(canvas, pairs(channels), { count: tensor.channels, group: channelGroup, title });
  });
  figure("#samples", samples, each("sample", data.sampleGroup), (canvas) => {
    const title = (i, size) => data.sampleNames[i] + more(size);
    drawBands(canvas, pairs(samples), { count: data.samples, group: data.sampleGroup, title });
  });
}

function reveal(tensor) {
  select(tensor);
  $("#detail").scrollIntoView({ block: "nearest" });
}

// The table, which grows a page at a time as it is scrolled

function rowsFrom(start) {
  return view.listed.slice(start, start + PAGE).map((tensor) => {
    const row = Object.assign(document.createElement("tr"), { tensor, tabIndex: 0 });
    const numbers = [number(tensor.min), number(tensor.max), tensor.sqnr?.toFixed(1) ?? "-", whole(tensor.nonfinite)];
    for (const text of [tensor.key, tensor.name, tensor.operator, ...numbers]) row.insertCell().textContent = text;
    row.cells[1].replaceChildren(...tensor.name.split(/(?=\/)/).flatMap((part) => [document.createElement("wbr"), part]));
    row.classList.toggle("constant", tensor.constant);
    row.classList.toggle("selected", tensor === view.selected);
    row.onclick = () => reveal(tensor);
    row.onkeydown = (event) => event.key === "Enter" && reveal(tensor);
    return row;
  });
}

function startAt(position) {
  view.start = position - (position % PAGE);
  $("#tensors tbody").replaceChildren(...rowsFrom(view.start));
  $("#scroller").scrollTop = 0;
}

function extend() {
  const [scroller, body] = [$("#scroller"), $("#tensors tbody")];
  const below = scroller.scrollHeight - scroller.scrollTop;
  if (view.start && scroller.scrollTop < scroller.clientHeight) {
    body.prepend(...rowsFrom((view.start -= PAGE)));
    scroller.scrollTop = scroller.scrollHeight - below;
  }
  if (below < 2 * scroller.clientHeight) body.append(...rowsFrom(view.start + body.rows.length));
}

// Bring the tensor's row into view, unless the search hides it.
function highlight(tensor) {
  const [scroller, { rows }] = [$("#scroller"), $("#tensors tbody")];
  const position = view.listed.indexOf(tensor);
  if (position >= 0 && !rows[position - view.start]) startAt(position);
  for (const row of rows) row.classList.toggle("selected", row.tensor === tensor);
  if (position < 0) return;
  const { offsetTop } = rows[position - view.start];
  if (offsetTop < scroller.scrollTop || offsetTop >= scroller.scrollTop + scroller.clientHeight) {
    scroller.scrollTop = offsetTop - scroller.clientHeight / 2;
  }
  extend();
}

function list() {
  const { column, direction } = view;
  const wanted = $("#search").value.trim().toLowerCase();
  const order = (a, b) => (a === null) - (b === null) || direction * ((a > b) - (a < b));
  view.listed = tensors.filter((tensor) => tensor.text.includes(wanted)).sort((a, b) => order(a[column], b[column]));
  $("#matches").textContent = `${whole(view.listed.length)} of ${whole(tensors.length)}`;
  for (const header of document.querySelectorAll("th")) {
    header.ariaSort = header.dataset.column !== column ? null : direction > 0 ? "ascending" : "descending";
  }
  startAt(0);
}

$("#search").oninput = list;
$("#scroller").onscroll = extend;
for (const header of document.querySelectorAll("th")) {
  header.onclick = () => {
    const { column } = header.dataset;
    const greatestFirst = column === "max" || column === "nonfinite";
    Object.assign(view, { column, direction: column === view.column ? -view.direction : greatestFirst ? -1 : 1 });
    list();
  };
}
const named = (link) => tensors.find((tensor) => tensor.key === link?.dataset.key);
for (const link of document.querySelectorAll("[data-key]")) link.onclick = () => reveal(named(link));

$("#tensors").classList.toggle("finite", !tensors.some((tensor) => tensor.nonfinite));
list();
drawNetwork();
const first = named($("[data-key]")) ?? tensors.find((tensor) => !tensor.constant);
if (first) select(first);
