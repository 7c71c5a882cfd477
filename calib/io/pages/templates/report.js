// The page of a dump: an overview of the network, the table of tensors, and the plots of the selected one.

const tensors = data.tensors.map((values, row) => {
  const tensor = Object.fromEntries(data.columns.map((column, i) => [column, values[i]]));
  const nonfinite = tensor.nan_count + tensor.inf_count;
  return { ...tensor, row, nonfinite, id: tensor.key.replaceAll(" ", ""), quiet: tensor.constant };
});
const computed = tensors.filter((tensor) => !tensor.constant);
const has = (field) => tensors.some((tensor) => tensor[field]);

// The numbers of the plots come as float32 in Base64.
function unpack(text = "") {
  return Array.from(new Float32Array(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer));
}

// As [low, high], or null where there was no value.
function unpackSpans(text) {
  const values = unpack(text);
  return Array.from({ length: values.length / 2 }, (_, i) => (Number.isNaN(values[2 * i]) ? null : values.slice(2 * i, 2 * i + 2)));
}

const spanText = (span, otherwise = "no finite values") => span?.map(number).join(" to ") ?? otherwise;
const harmText = (tensor) => tensor.harm !== null && `${percent(tensor.harm)}% of the harm`;

// An address may give a tensor's key or its name.
function named(text) {
  return tensors.find(({ id }) => id === text.replaceAll(" ", "")) ?? tensors.find(({ name }) => name === text);
}

const mostHarmful = computed.reduce((worst, tensor) => (tensor.harm > worst.harm ? tensor : worst), computed[0]);
const opening = named($("[data-key]")?.dataset.key ?? "") ?? mostHarmful;
const selected = () => named(address.get("tensor")) ?? opening;

function openTensor(tensor) {
  address.set({ tensor: tensor.id });
  bringIntoView($("#detail"));
}

// The overview, in which tensors that the search leaves out are grey

function drawOverview(listed) {
  const matching = new Set(listed);
  const ranges = unpackSpans(data.network);
  function draw(figure, colour, spanOf, y, ticks) {
    const layer = (matched) => computed.map((tensor) => (matching.has(tensor) === matched ? spanOf(tensor) : null));
    const describe = ({ name, row }) => lines(name, spanText(ranges[row], data.plots[row].empty), harmText(tensors[row]));
    return drawPlot($(`${figure} .plot`), {
      x: { ...countingAxis(computed.length), ...ticks },
      y,
      layers: { unmatched: layer(false), [colour]: layer(true) },
      describe: (i) => describe(computed[i]),
      choose: (i) => openTensor(computed[i]),
    });
  }
  const rangeAxis = data.linearReach ? logarithmicAxis(data.linearReach) : linearAxis;
  $("#harm").hidden = !has("harm");
  return [
    draw("#network", "bars", (tensor) => ranges[tensor.row], rangeAxis),
    draw("#harm", "harm", (tensor) => (tensor.harm ? [0, tensor.harm] : null), shareAxis, { ticks: [] }),
  ];
}

// The selected tensor

// Show a figure with a plot, or with the reason that it has none.
function showFigure(id, caption, note, plot) {
  $(`${id} figcaption`).replaceChildren(caption, " ", element("small", {}, note || ""));
  $(`${id} .plot`).hidden = !plot;
  if (plot) drawPlot($(`${id} .plot`), plot);
}

const eachOf = (noun, group) => (group > 1 ? `Range of every ${whole(group)} ${noun}s` : `Range of each ${noun}`);

function andNext(i, group, count) {
  const others = Math.min(group, count - i * group) - 1;
  return others ? ` and the next ${whole(others)}` : "";
}

function showHistogram(plots) {
  const ranges = unpackSpans(plots.ranges);
  const [low, high, ...counts] = unpack(plots.histogram);
  const width = (high - low) / counts.length;
  const ends = [...ranges.flat(), ...(plots.histogram ? [low, high] : [])];
  const [least, greatest] = [Math.min(...ends), Math.max(...ends)];
  const compact = (count) => count.toLocaleString("en", { notation: "compact" });
  const note = plots.histogram ? "on a log scale, with each method's range below" : `is not drawn: ${plots.noHistogram}`;
  showFigure("#histogram", "Histogram", note, plots.histogram && {
    x: { low: least, high: greatest > least ? greatest : least + 1, start: low, width, ticks: roundTicks(least, greatest, 5), format: number },
    y: logarithmicAxis(0.1, compact),
    layers: { bars: counts.map((count) => (count ? [0, count] : null)) },
    describe: (i) => lines(spanText([low + i * width, low + (i + 1) * width]), counted(counts[i], "value")),
  });
  const place = (value) => `${(100 * (value - least)) / (greatest - least || 1)}%`;
  $("#methods").replaceChildren(
    ...ranges.map((span, i) => {
      const style = `--low: ${place(span[0])}; --high: ${place(span[1])}`;
      return element("li", { style }, element("span", {}, data.methods[i]), " ", element("span", {}, spanText(span)));
    }),
  );
}

function showChannels(plots, count) {
  const group = plots.channelGroup;
  const [bars, moments] = [unpackSpans(plots.channels), unpackSpans(plots.moments)];
  const spread = moments.map((each, i) => each && [Math.max(each[0] - each[1], bars[i][0]), Math.min(each[0] + each[1], bars[i][1])]);
  const momentText = (i) => moments[i] && `mean ${number(moments[i][0])}, standard deviation ${number(moments[i][1])}`;
  const note = plots.channels ? plots.moments && "with the mean, \u00b1 one standard deviation" : `is not drawn: ${plots.noChannels}`;
  showFigure("#channels", eachOf("channel", group), note, plots.channels && {
    x: countingAxis(count, group),
    layers: { bars, spread, mean: moments.map((each) => each && [each[0], each[0]]) },
    describe: (i) => lines(`channel ${i * group}${andNext(i, group, count)}`, spanText(bars[i]), momentText(i)),
  });
}

function showSamples(plots) {
  const group = data.sampleGroup;
  const bars = unpackSpans(plots.samples);
  const origins = unpack(plots.nonfinite).map((row) => tensors[row]);
  const originText = (i) => origins[i] && `NaN or Inf, first in ${origins[i].name}`;
  showFigure("#samples", eachOf("sample", group), plots.nonfinite && "red where one held NaN or Inf", {
    x: countingAxis(data.samples, group),
    layers: { bars, nonfinite: origins.map(Boolean) },
    describe: (i) => lines(data.sampleNames[i] + andNext(i, group, data.samples), spanText(bars[i]), originText(i)),
  });
}

function showTensor(tensor) {
  const plots = data.plots[tensor.row];
  const facts = [
    tensor.key,
    tensor.operator,
    tensor.element_type,
    plots.empty ?? spanText([tensor.min, tensor.max]),
    tensor.count && counted(tensor.count, "value"),
    tensor.nan_count && `${whole(tensor.nan_count)} NaN`,
    tensor.inf_count && `${whole(tensor.inf_count)} Inf`,
    harmText(tensor),
    plots.unrounded && "not rounded when quantized",
    plots.fill && "mask's fill not plotted",
    tensor.constant && "a constant, so not plotted",
  ];
  $("#name").textContent = tensor.name;
  $("#facts").textContent = facts.filter(Boolean).map((fact) => fact.replaceAll(" ", "\u00a0")).join(" \u00b7 ");
  $("#place").textContent = data.places[plots.place] ?? "";
  $("#histogram").hidden = $("#channels").hidden = !plots.ranges;
  $("#samples").hidden = !plots.samples;
  showHistogram(plots);
  showChannels(plots, tensor.channels);
  showSamples(plots);
}

// The table, and what follows the address

const listed = browseTable($("#tensors"), {
  records: tensors,
  columns: [
    { field: "key", label: "key", by: "row" },
    { field: "name", label: "name", kind: "long" },
    { field: "operator", label: "operator" },
    { field: "min", label: "min", kind: "number", format: number },
    { field: "max", label: "max", kind: "number", format: number, descending: true },
    has("sqnr") && { field: "sqnr", label: "SQNR dB", kind: "number", format: decibels },
    has("harm") && { field: "harm", label: "harm %", kind: "number", format: percent, descending: true },
    has("nonfinite") && { field: "nonfinite", label: "NaN, Inf", kind: "number", format: whole, descending: true },
  ].filter(Boolean),
  order: has("harm") ? "-harm" : "key",
  included: (tensor) => !tensor.constant || address.get("constants"),
  parameter: "tensor",
  selected,
  opened: () => bringIntoView($("#detail")),
});

let [overviewOf, markers, shown] = [];
address.listeners.push(() => {
  const tensor = selected();
  $("#constants").checked = Boolean(address.get("constants"));
  if (overviewOf !== listed()) markers = drawOverview((overviewOf = listed()));
  for (const mark of markers) mark(computed.indexOf(tensor));
  $("#detail").hidden = !tensor;
  if (tensor && tensor !== shown) showTensor((shown = tensor));
});

$("#constants").parentElement.hidden = !has("constant");
$("#constants").onchange = ({ target }) => address.set({ constants: target.checked && "1" }, { replace: true });
for (const link of document.querySelectorAll("a[data-key]")) {
  link.onclick = (event) => {
    if (!isPlain(event)) return;
    event.preventDefault();
    openTensor(named(link.dataset.key));
  };
}
address.notify();
if (named(address.get("tensor"))) bringIntoView($("#detail"));
