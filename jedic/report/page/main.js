// What the mouse and the keys do, and the start.

// Scroll one pane, and never the page, until an element of it is in sight.
function scrollTo(pane, element) {
  if (!element?.isConnected) return;
  const [inner, outer] = [element.getBoundingClientRect(), pane.getBoundingClientRect()];
  const past = (from, to, low, high) => (from < low || to > high ? (from + to - low - high) / 2 : 0);
  const isWide = inner.width > outer.width - 40;
  pane.scrollTop += past(inner.top, inner.bottom, outer.top + 30, outer.bottom - 16);
  pane.scrollLeft += isWide ? 0 : past(inner.left, inner.right, outer.left, outer.right);
}

const reveal = (element) => element.scrollIntoView({ block: "nearest" });

function select(thing) {
  state.selected = thing;
  const { layer, cut } = thing;
  const hiding = folds.filter((x) => !x.isOpen && x.start <= layer?.place && layer.place < x.stop);
  for (const fold of hiding) fold.isOpen = true;
  if (hiding.length) drawGraph();
  else markGraph();
  markTable();
  markPlots();
  showDetails();
  scrollTo(part("graph"), cut ? drawn.cuts.get(cut) : selectedNode().element);
  scrollTo(part("table"), rowOf.get(layer));
}

function toggle(fold) {
  fold.isOpen = !fold.isOpen;
  drawGraph();
  const first = drawn.byPlace[fold.start];
  select(first.fold ? { fold: first.fold } : { layer: first.members[0] });
}

function foldAll(isOpen) {
  for (const fold of folds) fold.isOpen = isOpen;
  drawGraph();
  const node = selectedNode();
  if (node) select(node.fold ? { fold: node.fold } : { layer: node.members[0] });
}

// Each word must be the layer's number, or part of a name, an operator, its device or its precision.
function search() {
  const words = part("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const isFound = (layer) => words.every((word) =>
    word.replace(/^layer/, "") === String(layer.index) || layer.searchable.includes(word));
  state.matches = words.length ? new Set(layers.filter(isFound)) : null;
  part("matches").value = state.matches ? `${state.matches.size} of ${layers.length}` : "";
  fillTable();
  markGraph();
}

function move(stops, step) {
  const { layer, fold, cut } = state.selected ?? {};
  const at = stops.findIndex((x) => x.layer === layer && x.fold === fold && x.cut === cut);
  const next = at < 0 && Math.abs(step) < stops.length ? 0 : at + step;
  if (stops.length) select(stops[Math.min(Math.max(next, 0), stops.length - 1)]);
}

const STEPS = { ArrowDown: 1, ArrowUp: -1, PageDown: 12, PageUp: -12, End: Infinity, Home: -Infinity };
const tableStops = () => listed.map((layer) => ({ layer }));

function onKey(element, actions) {
  element.addEventListener("keydown", (event) => {
    const action = event.ctrlKey || event.metaKey || event.altKey ? null : actions(event);
    if (!action) return;
    event.preventDefault();
    action();
  });
}

onKey(part("table"), ({ key }) => key in STEPS && (() => move(tableStops(), STEPS[key])));
onKey(part("graph"), ({ key }) => {
  const { layer, fold } = state.selected ?? {};
  const place = layer?.place ?? fold?.start;
  const enclosing = folds.findLast((x) => x.isOpen && isInSight(x) && x.start <= place && place < x.stop);
  if (key in STEPS) return () => move(graphStops(), STEPS[key]);
  if (fold && ["Enter", " ", "ArrowRight"].includes(key)) return () => toggle(fold);
  return enclosing && key === "ArrowLeft" && (() => toggle(enclosing));
});
onKey(part("search"), ({ key }) => key === "Enter" && listed.length && (() => {
  select({ layer: listed[(listed.indexOf(state.selected?.layer) + 1) % listed.length] });
}));
onKey(document, ({ key, target }) => {
  if (key === "/" && target !== part("search")) return () => part("search").focus();
  return key === "Escape" && (() => { part("search").value = ""; search(); });
});

for (const layer of layers) {
  const ofNodes = layer.nodes.flatMap((node) => [node.op, node.name]);
  const texts = [layer.name, layer.output, layer.type, layer.device, layer.precision, ...ofNodes];
  layer.searchable = texts.join("\n").toLowerCase();
}
const colourings = [...categories, ...quantities];
const measured = quantities.find(({ key }) => key === "snr_db" || key === "measured_ms");
state.colouring = measured ?? categories[0];
part("colour").append(...colourings.map(({ key, name }) => html("option", { value: key }, name)));
part("colour").value = state.colouring.key;
part("colour").addEventListener("change", ({ target }) => {
  state.colouring = colourings[target.selectedIndex];
  colourGraph();
  colourTable();
});
part("search").addEventListener("input", search);
part("fold").addEventListener("click", () => foldAll(false));
part("unfold").addEventListener("click", () => foldAll(true));
window.addEventListener("resize", () => { drawPlots(); drawGraph(); });

if (layers.length) {
  drawPlots();
  drawGraph();
  drawTable();
  scrollTo(part("graph"), drawn.nodes[0].element);
  if (byIndex.has(data.selected)) select({ layer: byIndex.get(data.selected) });
  else showDetails();
}
