// The table of layers, which sorts by any column and shows only what the search finds.

const widthFor = ({ heading }) => 22 + 6 * heading.length;
const columns = [
  { key: "index", heading: "layer", width: 54, format: String },
  { key: "name", heading: "name" },
  { key: "type", heading: "type", width: 98 },
  ...categories.map((column) => ({ ...column, width: Math.max(widthFor(column), 76) })),
  ...quantities.map((column) => ({ ...column, width: Math.max(widthFor(column), 58) })),
];
const sorting = { column: columns[0], sign: 1 };
const rowOf = new Map();
const tableBody = html("tbody", {});
let listed = layers;

function drawTable() {
  for (const column of columns) {
    const button = html("button", { click: () => sortBy(column) }, column.heading);
    column.cell = html("th", { class: column.format ? "number" : "", scope: "col" }, button);
    if (column.width) column.cell.style.width = `${column.width}px`;
  }
  for (const layer of layers) {
    const cells = columns.map(({ key, format }) => {
      const isBlank = !known(layer[key]) || (layer[key] === 0 && key !== "index");
      const text = isBlank ? "" : format ? format(layer[key]) : layer[key];
      return html("td", format ? { class: "number" } : { title: text }, text);
    });
    layer.swatch = html("span", { class: "swatch" });
    cells[1].prepend(layer.swatch);
    rowOf.set(layer, html("tr", { click: () => select({ layer }) }, cells));
  }
  const head = html("thead", {}, html("tr", {}, columns.map((column) => column.cell)));
  const table = html("table", {}, head, tableBody);
  table.style.minWidth = `${sum(columns.map((column) => column.width ?? 100))}px`;
  part("table").append(table);
  colourTable();
  fillTable();
}

// The first click on a quantity puts its worst layers on top.
function sortBy(column) {
  const usual = column.total && !column.lowIsBad ? -1 : 1;
  Object.assign(sorting, { column, sign: sorting.column === column ? -sorting.sign : usual });
  fillTable();
  part("table").scrollTop = 0;
}

function fillTable() {
  const { column: { key, format }, sign } = sorting;
  const texts = new Intl.Collator("en", { numeric: true });
  const order = format ? (a, b) => a - b : texts.compare;
  listed = layers.filter((layer) => state.matches?.has(layer) ?? true);
  listed.sort((a, b) => known(b[key]) - known(a[key]) || sign * order(a[key], b[key]));
  tableBody.replaceChildren();
  for (const layer of listed) tableBody.append(rowOf.get(layer));
  for (const column of columns) column.cell.removeAttribute("aria-sort");
  sorting.column.cell.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

function colourTable() {
  const { colour } = palette();
  for (const layer of layers) layer.swatch.style.background = colour([layer]);
}

function markTable() {
  for (const [layer, row] of rowOf) row.classList.toggle("selected", layer === state.selected?.layer);
}
