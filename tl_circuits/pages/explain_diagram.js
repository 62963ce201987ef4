// The two drawings: the circuit, and a head's attention on the prompt. Text only ever enters them as text.
const KINDS = { Q: "query", K: "key", V: "value" };

function add(parent, name, attributes = {}, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [attribute, value] of Object.entries(attributes)) element.setAttribute(attribute, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function resize(svg, width, height) {
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  svg.setAttribute("height", height);
}

const signed = (value) => (value < 0 ? "−" : "+") + Math.abs(value).toPrecision(3);

// From white to blue for a share above 0, and to red below it.
function tint(share) {
  const full = share < 0 ? [213, 94, 0] : [0, 114, 178];
  return `rgb(${full.map((part) => Math.round(255 + (part - 255) * Math.abs(share)))})`;
}

function drawRows(svg, rows, step, width) {
  [...new Set(rows.map((row) => row.layer))].forEach((layer, index) => {
    const heights = rows.filter((row) => row.layer === layer).map((row) => row.y);
    const [top, bottom] = [heights[0] - step / 2, heights.at(-1) + step / 2];
    if (index % 2 === 0) add(svg, "rect", { class: "band", y: top, width, height: bottom - top, rx: 6 });
    add(svg, "text", { class: "layer", x: 5, y: (top + bottom) / 2 }, width < 480 ? layer : `layer ${layer}`);
  });
}

function drawEdge(svg, edge, places, largest) {
  const { source, target, kind, effect } = edge;
  const [d, thickness] = [curveOf(endsOf(edge, places)), 0.8 + (8 * Math.abs(effect)) / largest];
  const group = add(svg, "g", { class: `edge ${kind ?? "other"}`, "data-source": source, "data-target": target });
  add(group, "title", {}, `${source} → ${target}${kind ? `'s ${KINDS[kind]}` : ""}: ${signed(effect)}`);
  const dashes = effect < 0 ? `${4 + thickness} ${3 + thickness / 4}` : "none";
  add(group, "path", { class: "line", d, "stroke-width": thickness, "stroke-dasharray": dashes });
  add(group, "path", { class: "reach", d }); // Wide and unseen, so that a thin edge is easy to point at.
}

function drawNode(svg, node, { x, y }, effect, largest) {
  const isHead = !isMlp(node.node);
  const label = `${node.node}: ${signed(effect)}${node.confirmed ? ", confirmed by patching" : ""}`;
  const asButton = isHead ? { role: "button", tabindex: 0, "aria-label": label, "data-head": node.node } : {};
  const group = add(svg, "g", { class: "node", "data-name": node.node, transform: `translate(${x} ${y})`, ...asButton });
  const { width, height } = NODE;
  const fill = tint((0.55 * effect) / largest);
  add(group, "title", {}, label);
  add(group, "rect", { class: "reach", x: -width / 2 - 4, y: -21, width: width + 8, height: 42 });
  add(group, "rect", { class: "box", x: -width / 2, y: -height / 2, width, height, rx: isHead ? height / 2 : 3, fill });
  add(group, "text", {}, node.node);
  if (node.confirmed) drawTick(group, width / 2 - 3, -height / 2 + 1);
}

function drawTick(parent, x, y) {
  add(parent, "circle", { class: "confirmed", cx: x, cy: y, r: 6 });
  add(parent, "path", { class: "tick", d: `M${x - 3},${y} l2,2.5 l4,-5` });
}

function drawBar(svg, name, text, { y }, left, right) {
  const group = add(svg, "g", { class: "end", "data-name": name });
  add(group, "rect", { x: left, y: y - NODE.height / 2, width: right - left, height: NODE.height, rx: 5 });
  const label = add(group, "text", { x: (left + right) / 2, y }, text);
  const room = right - left - 12;
  if (label.getComputedTextLength() > room) label.style.fontSize = `${(12 * room) / label.getComputedTextLength()}px`;
}

// It is part of the drawing, so that a saved image has it. Gives the height at which it ends.
function drawLegend(svg, found, nodes, width, top) {
  const line = (kind, dashes) => (group) =>
    add(add(group, "g", { class: kind }), "path", { class: "line", d: "M0,0 h20", "stroke-width": 3, "stroke-dasharray": dashes });
  const box = (share) => (group) => add(group, "rect", { class: "box", y: -6, width: 20, height: 12, rx: 6, fill: tint(share) });
  const effect = found.isDifference ? "node" : "node directly";
  const entries = [
    ...Object.entries(KINDS).map(([kind, name]) => [line(kind, "none"), `into a ${name}`]),
    [line("other", "none"), nodes.some(({ node }) => isMlp(node)) && found.isDifference ? "into an MLP or the logits" : "into the logits"],
    [line("other", "5 3"), "lowers the answer"],
    [box(0.45), `${effect} raises it`],
    [box(-0.45), `${effect} lowers it`],
    ...(nodes.some((node) => node.confirmed) ? [[(group) => drawTick(group, 13, 0), "confirmed by patching"]] : []),
  ];
  let [x, y] = [4, top];
  for (const [drawSample, text] of entries) {
    const group = add(svg, "g", { class: "legend" });
    drawSample(group);
    const length = 25 + add(group, "text", { x: 25 }, text).getComputedTextLength();
    if (x + length > width) [x, y] = [4, y + 19];
    group.setAttribute("transform", `translate(${x} ${y})`);
    x += length + 16;
  }
  return y + 12;
}

function drawDiagram(svg, found, count) {
  const width = svg.parentElement.clientWidth;
  const [left, right] = [width < 480 ? 20 : 54, width - 2];
  const edges = found.edges.slice(0, count);
  const nodes = found.nodes.filter(({ node }) => !isBar(node) && edges.some((edge) => edge.source === node));
  const { rows, places, step } = layOut(nodes, edges, { left, right, top: 20 });
  const effectOf = (node) => (found.isDifference ? node.effect : node.direct);
  const largestOf = (values) => Math.max(...values.map(Math.abs)) || 1;
  const largestEdge = largestOf(found.edges.map((edge) => edge.effect));
  const largestNode = largestOf(found.nodes.filter(({ node }) => !isBar(node)).map(effectOf));

  svg.replaceChildren();
  drawRows(svg, rows, step, width);
  for (const edge of edges) drawEdge(svg, edge, places, largestEdge);
  drawBar(svg, "logits", `logits: ${found.answer}`, places.logits, left, right);
  drawBar(svg, "embed", "embed: the prompt's tokens", places.embed, left, right);
  for (const { names } of rows) {
    for (const name of [...names].sort((a, b) => places[a].x - places[b].x)) { // The Tab key goes in this order.
      const node = nodes.find((candidate) => candidate.node === name);
      drawNode(svg, node, places[name], effectOf(node), largestNode);
    }
  }
  resize(svg, width, drawLegend(svg, found, nodes, width, places.embed.y + 32));
}

// The tokens flow like text. Those after the destination, which the head can't see, are grey.
function drawAttention(svg, tokens, attention) {
  const width = svg.parentElement.clientWidth;
  const pen = Object.assign(document.createElement("canvas").getContext("2d"), { font: "12px monospace" });
  const most = Math.max(...attention);
  let [x, y, heightOfMost] = [1, 2, 0];
  svg.replaceChildren();
  tokens.forEach((token, position) => {
    const share = attention[position];
    const length = Math.max(pen.measureText(token).width + 6, 24);
    if (x + length > width - 1) [x, y] = [1, y + 35];
    const role = share === undefined ? "unseen" : position === attention.length - 1 ? "destination" : "seen";
    const group = add(svg, "g", { class: `token ${role}`, transform: `translate(${x} ${y})` });
    const percent = share === undefined ? "" : `${Math.round(100 * share)}%`;
    add(group, "title", {}, `position ${position}: ${percent || "not yet seen"}`);
    add(group, "rect", { width: length, height: 20, rx: 3, fill: tint(0.7 * Math.sqrt(share ?? 0)) });
    add(group, "text", { x: length / 2, y: 10.5 }, token);
    if (share >= 0.015) add(group, "text", { class: "share", x: length / 2, y: 27 }, percent);
    if (share === most) heightOfMost = y;
    x += length + 2;
  });
  resize(svg, width, y + 33);
  svg.parentElement.scrollTop = heightOfMost - 70;
}
