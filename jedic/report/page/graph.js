// The graph: a box for each layer or closed fold, a bracket for each open fold, a line for each cut.

const BRACKET = 20;
const SCROLLBAR = 16;
const LEAST_ZOOM = 0.75; // a graph that is wider still scrolls
const drawn = { nodes: [], byPlace: [], edges: [], cuts: new Map() };

// A bundle has no layer that was merged into another, so a stage may end at a number that is absent.
const lastUpTo = (index) => layers.findLast((layer) => layer.index <= index);
const madeCuts = new Set(data.stage_ends.map(lastUpTo));
const cheapCuts = new Set(data.cheapest_cuts.map(lastUpTo));

function visibleNodes() {
  const closed = new Map(); // by its first place. An outer fold comes first in the list, and wins.
  for (const fold of folds) if (!fold.isOpen && !closed.has(fold.start)) closed.set(fold.start, fold);
  const nodes = [];
  drawn.byPlace = [];
  while (drawn.byPlace.length < layers.length) {
    const fold = closed.get(drawn.byPlace.length);
    const members = fold ? membersOf(fold) : [layers[drawn.byPlace.length]];
    const read = members.flatMap((layer) => layer.sources.map((index) => byIndex.get(index)));
    const sources = new Set(read.map((layer) => drawn.byPlace[layer?.place]).filter(known));
    const last = members.at(-1);
    const cut = madeCuts.has(last) || cheapCuts.has(last) ? last : null;
    nodes.push({ fold, members, sources: [...sources], cut });
    for (const layer of members) drawn.byPlace[layer.place] = nodes.at(-1);
  }
  return nodes;
}

function drawGraph() {
  const nodes = (drawn.nodes = visibleNodes());
  const { edges, width, height, spineX } = layOut(nodes);
  const open = folds.filter((fold) => fold.isOpen && isInSight(fold));
  const margin = GAP + BRACKET * (Math.max(largest(open.map(depthOf)), -1) + 1);
  const room = part("graph").offsetWidth - SCROLLBAR;
  const zoom = Math.min(Math.max(room / (width + margin + GAP), LEAST_ZOOM), 1);
  const whole = Math.max(width + margin + GAP, room / zoom);
  const shift = margin + (whole - width - margin - GAP) / 2;
  drawn.edges = edges.map((points) => ({ points, element: drawEdge(points) }));
  drawn.cuts.clear();
  const boxes = [drawn.edges.map((edge) => edge.element), nodes.map(drawNode)];
  part("graph").replaceChildren(
    svg("svg", { width: whole * zoom, height: height * zoom, viewBox: `0 0 ${whole} ${height}` },
      svg("g", { transform: `translate(${shift} 0)` }, ...boxes),
      nodes.filter((node) => node.cutY).map((node) => drawCut(node, whole, shift + spineX)),
      open.map(drawBracket)));
  colourGraph();
  markGraph();
}

const around = (fold) =>
  folds.filter((other) => other !== fold && other.start <= fold.start && fold.stop <= other.stop);
const isInSight = (fold) => around(fold).every((outer) => outer.isOpen);
const depthOf = (fold) => around(fold).length;

function drawEdge(points) {
  const half = BOX.height / 2;
  const steps = points.slice(1).map((to, step) => {
    const from = points[step];
    const between = (from.y + to.y) / 2;
    const end = `${to.x} ${to.y - half}`;
    return `C${from.x} ${between} ${to.x} ${between} ${end}${to.width ? "" : `v${BOX.height}`}`;
  });
  return svg("path", { class: "edge", d: `M${points[0].x} ${points[0].y + half}${steps.join("")}` });
}

function drawNode(node) {
  const { fold, members } = node;
  const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}\u2026` : text);
  const box = (shift) => svg("rect", { ...BOX, x: shift, y: shift, rx: 5 });
  const title = fold ? `+ ${titleOf(fold)}` : `${members[0].index} ${members[0].type}`;
  const note = fold ? `layers ${spanOf(fold)}` : members[0].shape;
  node.boxes = fold ? [box(4), box(0)] : [box(0)];
  node.element = svg("g", {
    class: fold ? "node fold" : "node",
    transform: `translate(${node.x - BOX.width / 2} ${node.y - BOX.height / 2})`,
    click: () => (fold ? toggle(fold) : select({ layer: members[0] })),
  },
  svg("title", {}, fold ? "Click to unfold" : members[0].name),
  node.boxes,
  svg("text", { class: "title", x: 7, y: 14 }, clip(title, 17)),
  svg("text", { class: "note", x: 7, y: 28 }, clip(note, 21)));
  return node.element;
}

function drawBracket(fold) {
  const heights = drawn.byPlace.slice(fold.start, fold.stop).map((node) => node.y);
  const [top, bottom] = [smallest(heights) - BOX.height / 2, largest(heights) + BOX.height / 2];
  const x = 4 + BRACKET * depthOf(fold);
  return svg("g", { class: "bracket", click: () => toggle(fold) },
    svg("title", {}, `Fold ${titleOf(fold)}`),
    svg("rect", { x, y: top, width: BRACKET - 4, height: bottom - top, rx: 4 }),
    svg("text", { transform: `translate(${x + 4} ${top + 5}) rotate(90)` },
      `\u2212 ${titleOf(fold)}`));
}

function drawCut({ cut, cutY }, width, spineX) {
  const isMade = madeCuts.has(cut);
  const crossing = known(cut.cut_bytes) ? `, ${bytes(cut.cut_bytes)}` : "";
  const element = svg("g", { class: isMade ? "cut made" : "cut", click: () => select({ cut }) },
    svg("rect", { y: cutY - CUT_ROOM / 2, width, height: CUT_ROOM }),
    svg("line", { x2: width, y1: cutY, y2: cutY }),
    svg("text", { x: spineX, y: cutY + 4, "text-anchor": "middle" },
      `${isMade ? "cut" : "cheap cut"}: layer${cut.index}${crossing}`));
  drawn.cuts.set(cut, element);
  return element;
}

function colourGraph() {
  const { colour, legend } = palette();
  for (const { boxes, members } of drawn.nodes) {
    for (const box of boxes) box.setAttribute("fill", colour(members));
  }
  part("legend").replaceChildren(...legend);
}

function selectedNode() {
  const { layer, fold } = state.selected ?? {};
  return drawn.byPlace[layer?.place ?? fold?.start];
}

function markGraph() {
  const selected = selectedNode();
  part("graph").classList.toggle("searching", known(state.matches));
  for (const node of drawn.nodes) {
    node.element.classList.toggle("selected", node === selected);
    node.element.classList.toggle("match", node.members.some((layer) => !!state.matches?.has(layer)));
  }
  for (const { points, element } of drawn.edges) {
    element.classList.toggle("selected", points[0] === selected || points.at(-1) === selected);
  }
  for (const [cut, line] of drawn.cuts) line.classList.toggle("selected", cut === state.selected?.cut);
}

// Return what the arrow keys pass, in order.
function graphStops() {
  return drawn.nodes.flatMap(({ fold, members, cut, cutY }) => [
    fold ? { fold } : { layer: members[0] },
    ...(cutY ? [{ cut }] : []),
  ]);
}
