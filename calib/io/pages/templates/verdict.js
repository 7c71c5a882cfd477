// The page of a quantization or a comparison: a table of what was quantized, and the blame through the network.

// Names repeat, as a layer's output may be rounded too. So a row is known by its number.
const rows = data.rows.map((values, position) => {
  const row = Object.fromEntries(data.columns.map(({ field }, i) => [field, values[i]]));
  return { ...row, position, id: String(position + 1) };
});
const selected = () => rows.find(({ id }) => id === address.get("row")) ?? rows.find(({ name }) => name === address.get("row"));
const blamed = rows.some((row) => row.share);

const formats = { percent, decibels };
const listed = browseTable($("#layers"), {
  records: rows,
  columns: [
    { field: "id", label: "order", by: "position", kind: "number" },
    ...data.columns.map(({ kind, ...column }) => ({
      ...column,
      kind: kind in formats ? "number" : kind,
      format: formats[kind],
      descending: kind === "percent",
    })),
  ],
  order: blamed ? "-share" : "id",
  parameter: "row",
  selected,
});

function drawBlame(matching) {
  const layer = (matched) => rows.map((row) => (row.share && matching.has(row) === matched ? [0, row.share] : null));
  return drawPlot($("#blame .plot"), {
    x: { ...countingAxis(rows.length), format: (position) => whole(position + 1) },
    y: shareAxis,
    layers: { unmatched: layer(false), harm: layer(true) },
    describe: (i) => lines(rows[i].name, rows[i].operator, rows[i].share !== null && `${percent(rows[i].share)}% of the blame`),
    choose(i) {
      address.set({ row: rows[i].id });
      bringIntoView($("#layers tr[aria-current]") ?? $("#layers"));
    },
  });
}

let [drawnFor, mark] = [];
address.listeners.push(() => {
  if (!blamed) return;
  if (drawnFor !== listed()) mark = drawBlame(new Set((drawnFor = listed())));
  mark(rows.indexOf(selected()));
});
address.notify();
