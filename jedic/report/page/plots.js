// Plots along the layers, and the trade between speed and loss.

const PLOT = { height: 132, left: 52, right: 12, top: 8, bottom: 30 };
const INKS = ["#0b5cad", "#d9730d"];
let markers = [];

// Return about `count` round numbers that span the range.
function ticks(low, high, count, leastStep = 0) {
  const rough = (high - low) / count || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((x) => x * power >= rough) * power, leastStep);
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  return Array.from({ length: Math.max(last - first, 1) + 1 }, (_, place) => (first + place) * step);
}

// Return an empty plot with its axes, and the functions from values to its pixels.
function axes(width, xTicks, yTicks, xTitle, yFormat, xEnd = xTicks.at(-1)) {
  const [right, bottom] = [width - PLOT.right, PLOT.height - PLOT.bottom];
  const scale = (low, high, from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);
  const x = scale(xTicks[0], xEnd, PLOT.left + 4, right);
  const y = scale(yTicks[0], yTicks.at(-1), bottom, PLOT.top);
  const label = (anchor, at, text) => svg("text", { class: "tick", "text-anchor": anchor, ...at }, text);
  const plot = svg("svg", { width, height: PLOT.height, role: "img" },
    yTicks.flatMap((tick) => [
      svg("line", { class: "grid", x1: PLOT.left, x2: right, y1: y(tick), y2: y(tick) }),
      label("end", { x: PLOT.left - 4, y: y(tick) + 4 }, yFormat(tick)),
    ]),
    xTicks.filter((tick) => tick <= xEnd).flatMap((tick) => [
      svg("line", { class: "axis", x1: x(tick), x2: x(tick), y1: bottom, y2: bottom + 4 }),
      label("middle", { x: x(tick), y: bottom + 15 }, digits(tick, 6)),
    ]),
    svg("path", { class: "axis", fill: "none", d: `M${PLOT.left} ${PLOT.top}V${bottom}H${right}` }),
    svg("text", { x: (PLOT.left + right) / 2, y: bottom + 27, "text-anchor": "middle" }, xTitle));
  return { plot, x, y };
}

// A click picks the nearest layer that has a value.
function alongTheLayers(width, keys, format, pick, isLine = false) {
  const having = (key) => layers.filter((layer) => known(layer[key]));
  const values = keys.flatMap((key) => having(key).map((layer) => layer[key]));
  const last = Math.max(layers.at(-1).index, 1);
  const yTicks = ticks(Math.min(smallest(values), 0), largest(values), 3);
  const { plot, x, y } = axes(width, ticks(0, last, 6, 1), yTicks, "layer", format, last);
  const bar = Math.min(Math.max((x(1) - x(0)) / keys.length - 0.3, 1), 10);
  keys.forEach((key, series) => {
    const at = (layer) => x(layer.index) + bar * (series - (keys.length - 1) / 2);
    const steps = having(key).map((layer, place) =>
      isLine ? `${place ? "L" : "M"}${at(layer)} ${y(layer[key])}` : `M${at(layer)} ${y(0)}V${y(layer[key])}`);
    const stroke = { stroke: INKS[series], "stroke-width": isLine ? 1.5 : bar };
    plot.append(svg("path", { d: steps.join(""), fill: "none", ...stroke }));
  });
  const marker = svg("line", { class: "marker", y1: PLOT.top, y2: PLOT.height - PLOT.bottom });
  markers.push({ marker, x });
  plot.append(marker);
  plot.classList.add("clickable");
  plot.addEventListener("click", (event) => {
    const distance = (layer) => Math.abs(x(layer.index) - event.clientX + plot.getBoundingClientRect().left);
    select(pick(having(keys[0]).reduce((a, b) => (distance(b) < distance(a) ? b : a))));
    reveal(part("details"));
  });
  return plot;
}

function trade(width) {
  const points = data.candidates;
  const upTo = (key, room, count) => ticks(0, room * largest(points.map((point) => point[key])), count);
  const { plot, x, y } = axes(width, upTo("loss", 1, 5), upTo("fps", 1.2, 3), "estimated loss", amount);
  points.forEach((point, place) => {
    const [cx, cy] = [x(point.loss), y(point.fps)];
    const toLeft = cx > width / 2;
    plot.append(
      svg("circle", { cx, cy, r: 4, fill: INKS[place ? 0 : 1] }, svg("title", {}, point.split)),
      svg("text", { x: cx + (toLeft ? -7 : 7), y: cy + (place % 2 ? 12 : -4), "text-anchor": toLeft ? "end" : "start" },
        point.role));
  });
  return plot;
}

function drawPlots() {
  const has = (key) => layers.some((layer) => layer[key]);
  const ofLayers = (keys, isLine) => (width) =>
    alongTheLayers(width, keys, (value) => digits(value, 3), (layer) => ({ layer }), isLine);
  const ink = (series, text) => {
    const word = html("span", {}, text);
    word.style.color = INKS[series];
    return word;
  };
  const times = has("measured_ms")
    ? [["ms for each layer: ", ink(0, "measured"), " and ", ink(1, "estimated")],
      ofLayers(["measured_ms", "estimated_ms"])]
    : [[`Estimated ms for each layer${data.is_placed ? "" : ", on the GPU"}`], ofLayers(["estimated_ms"])];
  const isPlan = !has("snr_db") && !has("measured_ms"); // a measurement's page keeps to that
  const wanted = [
    has("snr_db") && [["SNR after each layer, in dB"], ofLayers(["snr_db"], true)],
    has("sensitivity") && [["Sensitivity to INT8"], ofLayers(["sensitivity"])],
    !has("snr_db") && (has("measured_ms") || has("estimated_ms")) && times,
    isPlan && has("cut_bytes") && [["Bytes that cross a cut"],
      (width) => alongTheLayers(width, ["cut_bytes"], amount, (cut) => ({ cut }))],
    isPlan && data.candidates.length > 1 && [["Estimated images/s against loss"], trade],
  ].filter(Boolean);
  markers = [];
  const figures = wanted.map(([title]) => html("figure", {}, html("figcaption", {}, title)));
  part("plots").replaceChildren(...figures);
  const widths = figures.map((figure) => figure.clientWidth);
  figures.forEach((figure, place) => figure.append(wanted[place][1](widths[place])));
  markPlots();
}

function markPlots() {
  const layer = state.selected?.layer ?? state.selected?.cut;
  for (const { marker, x } of markers) {
    marker.setAttribute("visibility", layer ? "visible" : "hidden");
    marker.setAttribute("transform", `translate(${x(layer?.index ?? 0)} 0)`);
  }
}
