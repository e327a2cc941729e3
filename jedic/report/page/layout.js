// A layered drawing in which a cut is a straight line: all that follows it lies below it.

const BOX = { width: 148, height: 34 };
const ROW = 52;
const CUT_ROOM = 22;
const GAP = 14;
const SWEEPS = 6;

// Each node has `sources`, which come before it, and may be followed by a `cut`. This gives it `x`
// and `y`, and a cut its `cutY`. It returns the edges, as the points that each passes.
function layOut(nodes) {
  const rows = [];
  const put = (item, row) => {
    while (rows.length <= row) rows.push([]);
    rows[row].push(Object.assign(item, { row, x: 0, above: [], below: [] }));
    return item;
  };
  const link = (upper, lower) => {
    upper.below.push(lower);
    lower.above.push(upper);
  };
  const edges = [];
  const lanes = new Map(); // a source's long edges share one lane, which has an item in each row
  const cutRows = new Map();
  let floor = 0;
  for (const node of nodes) {
    const earliest = Math.max(floor, ...node.sources.map((source) => source.row + 1));
    put(Object.assign(node, { width: BOX.width }), earliest);
    for (const source of node.sources) {
      if (!lanes.has(source)) lanes.set(source, [source]);
      const lane = lanes.get(source);
      while (source.row + lane.length < node.row) {
        lane.push(put({ width: 0, source }, source.row + lane.length));
        link(lane.at(-2), lane.at(-1));
      }
      const points = [...lane.slice(0, node.row - source.row), node];
      link(points.at(-2), node);
      edges.push(points);
    }
    if (node.cut) cutRows.set((floor = rows.length), node);
  }

  // The longest path runs straight down, or the drawing would wander off to one side.
  const depth = (item) => (item.source ?? item).row;
  const deepest = (among) => among.reduce((a, b) => (depth(b) >= depth(a) ? b : a), among[0]);
  const spine = deepest(nodes);
  for (let item = spine; item; item = deepest(item.above)) item.isSpine = true;

  let y = BOX.height / 2 + GAP;
  rows.forEach((items, row) => {
    if (cutRows.has(row)) {
      cutRows.get(row).cutY = y - ROW / 2 + CUT_ROOM / 2;
      y += CUT_ROOM;
    }
    for (const item of items) item.y = y;
    y += ROW;
    // An item goes under those that it reads. Of those under one source, boxes go to the left of
    // the longest path, and lanes to its right.
    const side = (item) => (item.isSpine ? 0 : item.width ? -1 : 1);
    const under = (item) => (item.isSpine ? 0 : Math.round(middle(item, item.above)));
    items.sort((a, b) => under(a) - under(b) || side(a) - side(b));
    spread(items, "above");
  });
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    [...rows].reverse().forEach((items) => spread(items, "below"));
    rows.forEach((items) => spread(items, "above"));
  }
  const all = rows.flat();
  const left = smallest(all.map((item) => item.x - item.width / 2));
  for (const item of all) item.x -= left;
  const width = largest(all.map((item) => item.x + item.width / 2));
  return { edges, width, height: y, spineX: spine.x };
}

// Boxes line up with boxes, and lanes with lanes, so that both run straight.
function middle(item, neighbours) {
  const alike = neighbours.filter((other) => other.width === item.width);
  const chosen = alike.length ? alike : neighbours;
  return chosen.length ? sum(chosen.map((other) => other.x)) / chosen.length : item.x;
}

// Move a row's items as near to their neighbours as their order and their widths allow. That is an
// isotonic regression: runs that would overlap are pooled, and move as one.
function spread(items, side) {
  const pools = [];
  let offset = 0;
  const offsets = items.map((item, place) => {
    offset += place ? (items[place - 1].width + item.width) / 2 + GAP : 0;
    const isLed = item[side].some((other) => other.width === item.width);
    const weight = item.isSpine ? 1e6 : (item.width ? 1 : 0.02) * (isLed ? 1 : 0.1);
    const wanted = item.isSpine ? 0 : middle(item, item[side]);
    pools.push({ weight, pull: weight * (wanted - offset), count: 1 });
    const at = (pool) => pool.pull / pool.weight;
    while (pools.length > 1 && at(pools.at(-2)) > at(pools.at(-1))) {
      const last = pools.pop();
      for (const key in last) pools.at(-1)[key] += last[key];
    }
    return offset;
  });
  const places = pools.flatMap((pool) => Array(pool.count).fill(pool.pull / pool.weight));
  items.forEach((item, place) => { item.x = places[place] + offsets[place]; });
}
