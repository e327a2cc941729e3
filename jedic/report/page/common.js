// The data, the page's state, and what every view needs to show them.

const data = JSON.parse(document.getElementById("data").textContent);
const layers = data.layers;
layers.forEach((layer, place) => { layer.place = place; });
const byIndex = new Map(layers.map((layer) => [layer.index, layer]));
const folds = data.folds.map(([start, stop, repeats]) => ({ start, stop, repeats, isOpen: false }));

const state = {
  selected: null, // {layer}, {fold} or {cut}, where a cut is the layer that it follows
  matches: null, // the layers that the search finds; null without one
  colouring: null,
};

// Children that are strings become text nodes, so a name can never be markup.
function make(namespace, tag, attributes, children) {
  const node = document.createElementNS(namespace, tag);
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(key, value);
    else node.setAttribute(key, value);
  }
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) =>
  make("http://www.w3.org/1999/xhtml", tag, attributes, children);
const svg = (tag, attributes, ...children) =>
  make("http://www.w3.org/2000/svg", tag, attributes, children);
const part = (id) => document.getElementById(id);

const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const known = (value) => value !== null && value !== undefined;

function digits(value, count) {
  const isTiny = value !== 0 && Math.abs(value) < 1e-4;
  return isTiny ? value.toExponential(count - 1) : String(Number(value.toPrecision(count)));
}

function scaled(value, units) {
  const power = Math.min(Math.max(Math.floor(Math.log10(value / 0.9995) / 3), 0), units.length - 1);
  return digits(value / 1000 ** power, 3) + units[power];
}
const amount = (count) => scaled(count, ["", "k", "M", "G", "T"]);
const bytes = (count) => scaled(count, [" B", " kB", " MB", " GB"]);

// The numbers that a layer may have. `total` gives a fold's from those of its layers.
const quantities = [
  { key: "snr_db", name: "error (SNR, dB)", heading: "SNR dB", total: smallest, lowIsBad: true,
    format: (value) => value.toFixed(1) },
  { key: "sensitivity", name: "error (INT8 sensitivity)", heading: "sensitivity", total: sum,
    format: (value) => digits(value, 2) },
  { key: "measured_ms", name: "time (measured, ms)", heading: "meas. ms", total: sum,
    format: (value) => digits(value, 3) },
  { key: "estimated_ms", name: `time (estimated${data.is_placed ? "" : " on the GPU"}, ms)`,
    heading: "est. ms", total: sum, format: (value) => digits(value, 2) },
  { key: "macs", name: "work (multiply-adds)", heading: "MACs", total: sum, format: amount },
].filter(({ key }) => layers.some((layer) => layer[key]));

const categories = [
  data.is_placed
    ? { key: "device", name: "device", heading: "device" }
    : { key: "device", name: "device (where it could run)", heading: "could run on" },
  { key: "precision", name: "precision", heading: "precision" },
];

const CATEGORY_COLOURS = {
  gpu: "#fbd9b5", cpu: "#f0cce4", dla: "#b7e4d3", dla0: "#b7e4d3", dla1: "#d3ecae",
  "dla0+dla1": "#a9dfe3", "dla, rewritten": "#c3def5",
  int8: "#b7e4d3", fp16: "#c3def5", fp32: "#f0cce4",
};
const NEUTRAL = "#eceff3";
const categoryColour = (value) => CATEGORY_COLOURS[value] ?? (known(value) ? "#ddd6f3" : NEUTRAL);
const ramp = (share) => `hsl(${48 - 44 * share} 95% ${96 - 32 * share}%)`;

// Return what a group of layers has of a quantity or a category: null if nothing, or nothing shared.
function valueOf(members, { key, total }) {
  const values = members.map((layer) => layer[key]).filter(known);
  if (!values.length) return null;
  return total ? total(values) : values.every((value) => value === values[0]) ? values[0] : "mixed";
}

// Return the colour of any group of layers under the current colouring, and the legend. A fold
// takes its worst layer's, so that one scale serves the graph and the table.
function palette() {
  const { key, total, format, lowIsBad } = state.colouring;
  const values = layers.map((layer) => layer[key]).filter(known);
  const swatch = (background, more = "") => {
    const box = html("span", { class: `swatch ${more}` });
    box.style.background = background;
    return box;
  };
  if (!total) {
    const keys = [...new Set(values)].map((x) => html("span", {}, swatch(categoryColour(x)), x));
    return { colour: (members) => categoryColour(valueOf(members, { key })), legend: keys };
  }
  // An SNR above 60 dB is no error to speak of, and would wash out the differences below it.
  const good = lowIsBad ? Math.min(largest(values), 60) : 0;
  const bad = lowIsBad ? Math.min(smallest(values), good - 1) : largest(values);
  const share = (value) => Math.max((value - good) / (bad - good || 1), 0);
  const scale = swatch(`linear-gradient(to right, ${[0, 0.5, 1].map(ramp)})`, "ramp");
  const colour = (members) => {
    const worst = valueOf(members, { key, total: lowIsBad ? smallest : largest });
    return known(worst) ? ramp(share(worst)) : NEUTRAL;
  };
  return { colour, legend: [html("span", {}, format(good), scale, format(bad))] };
}

const membersOf = (fold) => layers.slice(fold.start, fold.stop);
const spanOf = (fold) => `${layers[fold.start].index}-${layers[fold.stop - 1].index}`;

function titleOf(fold) {
  const period = (fold.stop - fold.start) / fold.repeats;
  const types = membersOf(fold).slice(0, period).map((layer) => layer.type);
  const block = period > 1 ? `block of ${period}` : types[0];
  return fold.repeats > 1 ? `${fold.repeats} \u00d7 ${block}` : block;
}
