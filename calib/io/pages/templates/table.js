// A table that can be searched and sorted, whose rows are links. It shows what the address says.

const PAGE_ROWS = 500;

// A test for whole names, with * ? [abc] and [!abc] as in a shell.
function globTest(pattern) {
  const token = /\[(!?)(\][^\]]*|[^\]]+)\]|[^]/gu;
  const parts = [""]; // As regular expressions, what lies between the stars.
  for (const [text, negated, members] of pattern.matchAll(token)) {
    if (text === "*") parts.push("");
    else if (members) parts[parts.length - 1] += `[${negated && "^"}${members.replace(/[\\\]^[]/g, "\\$&")}]`;
    else parts[parts.length - 1] += text === "?" ? "." : text.replace(/[$()*+.?[\\\]^{|}]/, "\\$&");
  }
  // Each middle part takes its first match and is never tried again, or many stars would take exponential time.
  const middle = parts.slice(1, -1).map((part, i) => `(?=(.*?${part}))(?:\\${i + 1})`);
  try {
    const expression = new RegExp(`^${parts[0]}${middle.join("")}${parts.length > 1 ? `.*${parts.at(-1)}` : ""}$`, "su");
    return (name) => expression.test(name);
  } catch {
    return () => false; // A range that runs backwards, such as [z-a].
  }
}

// As `calib show` matches: part of the name, a glob for all of it, the operator or the key, in any case.
function searchTest(text) {
  const pattern = text.trim().toLowerCase();
  const glob = globTest(pattern);
  return ({ name, operator, key }) =>
    name.toLowerCase().includes(pattern) ||
    glob(name.toLowerCase()) ||
    operator?.toLowerCase() === pattern ||
    key?.replaceAll(" ", "") === pattern.replaceAll(" ", "");
}

// Fill `section`, which the macro `browser` of parts.html made.
//   records:   each has a name and an id, and may have an operator, a key, and `quiet` to be set apart
//   columns:   each has the `field` to show and a `label`; perhaps a `kind` (long, number), a `format`, the field to
//              sort `by`, and whether the greatest come first (`descending`)
//   order:     the field that sorts the rows at first, after a - if the greatest come first
//   included:  whether a record is listed at all, given the address
//   parameter: the part of the address that holds the selected record's `id`
//   selected:  the record that the address selects
//   opened:    called after a row was clicked
// Returns a function that gives the records which are listed.
function browseTable(section, { records, columns, order, included = () => true, parameter, selected, opened = () => {} }) {
  const [search, scroller, body] = ["[type=search]", ".scroller", "tbody"].map((selector) => $(selector, section));
  const [previous, next] = section.querySelectorAll(".controls button");
  const link = (record) => ({ [parameter]: record.id });
  let [listed, start, listedFor, current] = [[], 0, null, null];

  function sortBy({ field, descending }) {
    const [first, reversed] = descending ? [`-${field}`, field] : [field, `-${field}`];
    address.set({ sort: (address.get("sort") || order) === first ? reversed : first }, { replace: true });
  }
  const headers = columns.map((column) => {
    const button = element("button", { onclick: () => sortBy(column) }, column.label);
    return element("th", { className: column.kind ?? "", scope: "col" }, button);
  });
  $("thead tr", section).append(...headers);

  function list() {
    const sort = address.get("sort") || order;
    const column = columns.find(({ field }) => field === sort.replace(/^-/, "")) ?? columns[0];
    const [by, direction] = [column.by ?? column.field, sort === `-${column.field}` ? -1 : 1];
    const compare = (a, b) => (a === null) - (b === null) || direction * ((a > b) - (a < b));
    const matching = records.filter(searchTest(address.get("search")));
    listed = matching.filter(included).sort((a, b) => compare(a[by], b[by]));
    headers.forEach((header, i) => (header.ariaSort = columns[i] !== column ? null : direction > 0 ? "ascending" : "descending"));
    const hidden = matching.length - listed.length;
    $("output", section).textContent = `${whole(listed.length)} of ${whole(records.length)}${hidden ? `, and ${whole(hidden)} hidden` : ""}`;
    showPage(0);
  }

  function rowOf(record) {
    const cells = columns.map(({ field, kind = "", format = (text) => text ?? "" }) => {
      if (field !== "name") return element("td", { className: kind }, format(record[field]));
      const breakable = record.name.split(/(?=\/)/).flatMap((part) => [element("wbr"), part]);
      return element("td", { className: kind }, element("a", { href: address.with(link(record)), tabIndex: -1 }, ...breakable));
    });
    return element("tr", { record, className: record.quiet ? "quiet" : "" }, ...cells);
  }

  function showPage(position) {
    start = position - (position % PAGE_ROWS);
    body.replaceChildren(...listed.slice(start, start + PAGE_ROWS).map(rowOf));
    scroller.scrollTop = 0;
    $(".pages", section).hidden = listed.length <= PAGE_ROWS;
    $(".pages span", section).textContent = `${whole(start + 1)} to ${whole(start + body.rows.length)}`;
    previous.ariaDisabled = start === 0;
    next.ariaDisabled = start + PAGE_ROWS >= listed.length;
    markSelected();
  }

  // The table is one stop for Tab, at the selected row. The arrow keys move within it.
  function markSelected() {
    const rows = [...body.rows];
    const stop = rows.find((row) => row.record === current) ?? rows[0];
    for (const row of rows) {
      row.ariaCurrent = row.record === current ? "true" : null;
      $("a", row).tabIndex = row === stop ? 0 : -1;
    }
  }

  function rowAt(position) {
    if (!body.rows[position - start]) showPage(position);
    return body.rows[position - start];
  }

  // Only the table scrolls, never the page, and only if the row's name is out of sight.
  function scrollToRow(row) {
    const top = row.getBoundingClientRect().top - $("thead", section).getBoundingClientRect().bottom;
    const room = scroller.clientHeight - $("thead", section).offsetHeight;
    if (top + row.offsetHeight <= 0 || top >= room) scroller.scrollTop += top - room / 6;
  }

  address.listeners.push(() => {
    // The rows are made again only if something other than the selection has changed.
    const [before, wanted] = [current, address.with({ [parameter]: "" })];
    current = selected();
    if (search.value !== address.get("search")) search.value = address.get("search");
    if (wanted !== listedFor) list();
    listedFor = wanted;
    if (current !== before && listed.includes(current)) scrollToRow(rowAt(listed.indexOf(current)));
    markSelected();
  });
  search.oninput = () => address.set({ search: search.value }, { replace: true });
  // A handler that returns false swallows the key, so none of these returns a value.
  search.onkeydown = (event) => {
    if (event.key === "Enter" && listed.length) address.set(link(listed[0]));
  };
  previous.onclick = () => start > 0 && showPage(start - PAGE_ROWS);
  next.onclick = () => start + PAGE_ROWS < listed.length && showPage(start + PAGE_ROWS);
  body.onclick = (event) => {
    const row = event.target.closest("tr");
    if (!row || !isPlain(event)) return;
    event.preventDefault();
    address.set(link(row.record));
    $("a", row).focus({ preventScroll: true });
    opened();
  };
  // The selection follows when the key is released, since browsers limit how often the address may change.
  let moved = false;
  body.onkeydown = (event) => {
    const from = start + event.target.closest("tr").sectionRowIndex;
    const to = stepByKey(event, from, listed.length, ["ArrowUp", "ArrowDown"]);
    if (to === undefined) return;
    $("a", rowAt(to)).focus();
    moved = true;
  };
  body.onkeyup = (event) => {
    if (moved) address.set(link(event.target.closest("tr").record), { replace: true });
    moved = false;
  };
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    search.focus();
  });
  return () => listed;
}
