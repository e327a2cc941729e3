// The panel that tells all about the selected layer, fold or cut.

const KEYS = [
  ["/", "search"], ["Enter", "next match; unfold"], ["\u2191 \u2193", "move in the graph or table"],
  ["\u2192 \u2190", "unfold, fold"], ["Esc", "clear the search"],
];

const facts = (pairs) =>
  html("dl", {}, pairs.flatMap(([key, value]) => [html("dt", {}, key), html("dd", {}, value)]));
const section = (title, lines) =>
  lines?.length ? [html("h3", {}, title), ...lines.map((line) => html("p", {}, line))] : [];

function figuresOf(members) {
  return [...categories, ...quantities].flatMap((column) => {
    const value = valueOf(members, column);
    return known(value) ? [[column.heading, column.format?.(value) ?? value]] : [];
  });
}

function layerDetails(layer) {
  const enclosing = folds.findLast((fold) => fold.start <= layer.place && layer.place < fold.stop);
  return [
    html("h2", {}, `Layer ${layer.index}: ${layer.type}`),
    html("p", {}, layer.name),
    facts([...figuresOf([layer]), ["parameters", amount(layer.parameters)]]),
    ...section("Why it is here", layer.reasons),
    ...section("Rewrites", layer.rewrites),
    ...section("Kernels", layer.kernels),
    ...section("Reads", layer.inputs),
    ...section("Writes", [`${layer.shape} ${layer.output}`]),
    ...layer.nodes.flatMap((node) => [
      html("h3", { title: node.name }, node.op),
      facts(Object.entries(node.attributes)),
    ]),
    ...(known(layer.cut_bytes)
      ? [html("button", { click: () => select({ cut: layer }) }, "Cut after this layer")] : []),
    ...(enclosing ? [html("button", { click: () => toggle(enclosing) }, "Fold its block")] : []),
  ];
}

function foldDetails(fold) {
  const members = membersOf(fold);
  const block = members.slice(0, members.length / fold.repeats).map((layer) => layer.type);
  return [
    html("h2", {}, `Layers ${spanOf(fold)}: ${titleOf(fold)}`),
    facts(figuresOf(members)),
    ...section("Each block", [block.join(", ")]),
    html("button", { click: () => toggle(fold) }, fold.isOpen ? "Fold" : "Unfold"),
  ];
}

function cutDetails(cut) {
  const work = (members) => sum(members.map((layer) => layer.macs));
  const before = work(layers.slice(0, cut.place + 1)) / (work(layers) || 1);
  const isMade = madeCuts.has(cut);
  return [
    html("h2", {}, `Cut after layer ${cut.index}`),
    html("p", {}, isMade ? "This is one of the cuts of:" : "To cut here, compile with:"),
    html("code", {}, `--split ${isMade ? data.split : `${data.two_stages}@layer${cut.index}`}`),
    facts([
      ["work before", `${Math.round(100 * before)}%`],
      ["tensors", String(cut.cut_tensors)],
      ...(known(cut.cut_bytes) ? [["bytes", bytes(cut.cut_bytes)]] : []),
    ]),
  ];
}

function showDetails() {
  const { layer, fold, cut } = state.selected ?? {};
  const idle = () => [html("p", {}, "Click a layer, a fold or a cut."), html("h3", {}, "Keys"), facts(KEYS)];
  const content = layer ? layerDetails(layer) : fold ? foldDetails(fold) : cut ? cutDetails(cut) : idle();
  const hadFocus = part("details").contains(document.activeElement);
  part("details").replaceChildren(...content);
  if (hadFocus) part("details").focus({ preventScroll: true });
}
