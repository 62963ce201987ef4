// Where the diagram's nodes go. Layers are rows, and within its row a node goes where it hides the fewest edges.
const NODE = { width: 54, height: 24 };
const PORTS = { Q: -15, K: 0, V: 15 }; // Where on a head each kind of edge arrives.

const isBar = (name) => name === "embed" || name === "logits"; // These span the diagram.
const isMlp = (name) => name.startsWith("MLP");

// From the top down. A crowded layer takes several rows, and an MLP sits above the heads of its layer that feed it.
function rowsOf(nodes, edges, perRow) {
  const layerOf = Object.fromEntries(nodes.map(({ node, layer }) => [node, layer]));
  const layers = [...new Set(Object.values(layerOf))].filter((layer) => layer >= 0).sort((a, b) => b - a);
  return layers.flatMap((layer) => {
    const names = nodes.filter((node) => node.layer === layer).map(({ node }) => node);
    const raised = names.filter((name) => edges.some((edge) => edge.target === name && layerOf[edge.source] === layer));
    const rest = names.filter((name) => !raised.includes(name));
    const count = Math.ceil(rest.length / perRow);
    const parts = Array.from({ length: count }, (_, part) => rest.filter((_, index) => index % count === part));
    return [raised, ...parts].filter((part) => part.length).map((part) => ({ layer, names: part }));
  });
}

// An edge leaves the top of its source and enters the bottom of its target. It meets a bar head on.
function endsOf({ source, target, kind }, places) {
  const [from, to] = [places[source], places[target]];
  const x2 = isBar(target) ? from.x : to.x + (PORTS[kind] ?? 0);
  return { x1: isBar(source) ? x2 : from.x, y1: from.y - NODE.height / 2, x2, y2: to.y + NODE.height / 2 };
}

function curveOf({ x1, y1, x2, y2 }) {
  const third = (y2 - y1) / 3;
  return `M${x1},${y1} C${x1},${y1 + third} ${x2},${y2 - third} ${x2},${y2}`;
}

function passesBehind({ x1, y1, x2, y2 }, { x, y }) {
  if (y >= y1 || y <= y2) return false;
  const xAt = (height) => {
    const t = (height - y1) / (y2 - y1);
    return x1 + (x2 - x1) * t * t * (3 - 2 * t);
  };
  const atTop = xAt(y - NODE.height / 2);
  const atBottom = xAt(y + NODE.height / 2);
  return Math.abs((atTop + atBottom) / 2 - x) < Math.abs(atTop - atBottom) / 2 + NODE.width / 2 + 5;
}

function runsAlong(a, b) {
  const overlap = Math.min(a.y1, b.y1) - Math.max(a.y2, b.y2);
  return overlap > 0 && Math.abs(a.x1 - b.x1) < 9 && Math.abs(a.x2 - b.x2) < 9;
}

// The tidiest of these spots for a node: near the middle, with short edges that hide nothing and that nothing hides.
function tidiest(name, spots, edges, places) {
  const isOwn = (edge) => edge.source === name || edge.target === name;
  const ready = edges.filter((edge) => [edge.source, edge.target].every((end) => end === name || end in places));
  const own = ready.filter(isOwn);
  const otherLines = ready.filter((edge) => !isOwn(edge)).map((edge) => endsOf(edge, places));
  const otherNodes = Object.keys(places).filter((other) => other !== name && !isBar(other)).map((other) => places[other]);
  const trial = { ...places };
  const costs = spots.map((spot) => {
    trial[name] = spot;
    let cost = 0.012 * Math.abs(spot.x - places.logits.x);
    for (const line of otherLines) if (passesBehind(line, spot)) cost += 6;
    for (const edge of own) {
      const line = endsOf(edge, trial);
      cost += 0.006 * Math.abs(line.x2 - line.x1);
      for (const node of otherNodes) if (passesBehind(line, node)) cost += 6;
      for (const other of otherLines) if (runsAlong(line, other)) cost += 4;
    }
    return cost;
  });
  return spots[costs.indexOf(Math.min(...costs))];
}

// Nodes are placed largest first, and then each is moved a few times. A crowded row keeps to even slots, so all fit.
function layOut(nodes, edges, { left, right, top }) {
  const room = NODE.width + 8;
  const lane = edges.some((edge) => isBar(edge.source) && isBar(edge.target)) ? 16 : 0; // For the direct path.
  const perRow = Math.max(1, Math.floor((right - left - lane) / room));
  const rows = rowsOf(nodes, edges, perRow);
  const step = Math.max(44, Math.min(170, 620 / (rows.length + 1)));
  const middle = (left + right) / 2;
  const places = { logits: { x: middle, y: top }, embed: { x: left + 9, y: top + step * (rows.length + 1) } };
  rows.forEach((row, index) => {
    row.y = top + step * (index + 1);
    const count = 2 * row.names.length > perRow ? perRow : 5 * perRow;
    const [first, last] = [left + lane + room / 2, right - room / 2];
    row.slots = Array.from({ length: count }, (_, slot) => first + ((last - first) * slot) / Math.max(count - 1, 1));
  });

  const inOrder = [...new Set(edges.map((edge) => edge.source))].filter((name) => !isBar(name));
  for (let round = 0; round < 3; round += 1) {
    for (const name of inOrder) {
      const { y, names, slots } = rows.find((row) => row.names.includes(name));
      const taken = names.filter((other) => other !== name && other in places).map((other) => places[other].x);
      const free = slots.filter((x) => taken.every((other) => Math.abs(x - other) > room - 1));
      places[name] = tidiest(name, free.map((x) => ({ x, y })), edges, places);
    }
  }
  return { rows, places, step };
}
