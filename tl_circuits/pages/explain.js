// Choosing a head, and how many edges are drawn.
const found = tlc.data("explanation");
const [diagram, slider, menu, pointed] = ["diagram", "edge-count", "head", "pointed"].map((id) => document.getElementById(id));
let chosen = found.edges.map((edge) => edge.source).find((name) => name in found.attention);

function showChosen() {
  if (!chosen) return;
  menu.value = chosen;
  for (const node of diagram.querySelectorAll("[data-head]")) node.setAttribute("aria-pressed", node.dataset.head === chosen);
  for (const edge of diagram.querySelectorAll(".edge")) {
    edge.classList.toggle("chosen", edge.dataset.source === chosen || edge.dataset.target === chosen);
  }
  for (const panel of document.querySelectorAll(".panel")) panel.hidden = panel.id !== `panel-${chosen}`;
  drawAttention(document.querySelector(`#panel-${chosen} .strip svg`), found.tokens, found.attention[chosen]);
}

function redraw() {
  drawDiagram(diagram, found, slider.valueAsNumber);
  document.getElementById("edges-shown").textContent = `${slider.value} of ${slider.max}`;
  showChosen();
}

// A head that is not drawn yet brings in as many edges as it takes to reach it.
function choose(head, { reveal = false } = {}) {
  chosen = head;
  const needed = 1 + found.edges.findIndex((edge) => edge.source === head);
  if (needed > slider.valueAsNumber) {
    slider.value = needed;
    redraw();
  } else {
    showChosen();
  }
  // On a phone the panel is under the diagram, where nobody would see it change.
  const panel = document.getElementById(`panel-${head}`);
  const { top, bottom } = panel.getBoundingClientRect();
  if (reveal && (top > innerHeight - 120 || bottom < 240)) panel.scrollIntoView({ behavior: "smooth" });
}

diagram.addEventListener("click", ({ target }) => {
  const head = target.closest("[data-head]")?.dataset.head;
  if (head) choose(head, { reveal: true });
});
diagram.addEventListener("keydown", (event) => {
  if (!event.target.dataset.head || !["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  choose(event.target.dataset.head);
});
diagram.addEventListener("pointerover", ({ target }) => {
  const title = target.closest(".edge, .node")?.querySelector("title");
  if (title) pointed.textContent = title.textContent;
});
menu?.addEventListener("change", () => choose(menu.value));
slider.addEventListener("input", redraw);

for (const name of document.querySelectorAll("[data-node]")) {
  if (!(name.dataset.node in found.attention)) continue;
  const button = Object.assign(document.createElement("button"), { type: "button", className: "link", textContent: name.textContent });
  button.addEventListener("click", () => choose(name.dataset.node, { reveal: true }));
  name.replaceChildren(button);
}

for (const prompt of document.querySelectorAll(".tokens")) prompt.scrollTop = prompt.scrollHeight; // Its end matters most.

// A notebook may give the page its width only later.
let drawnWidth = 0;
function fit() {
  const width = document.getElementById("circuit").clientWidth;
  if (width === drawnWidth) return;
  drawnWidth = width;
  redraw();
}
new ResizeObserver(() => requestAnimationFrame(fit)).observe(document.getElementById("circuit"));
fit();
