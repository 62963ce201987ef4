for (const plot of document.querySelectorAll(".plot")) {
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  // Without dragging, a finger on a figure still scrolls the page.
  Plotly.newPlot(plot, data, { ...layout, dragmode: false }, { responsive: true, displayModeBar: false });
}

const head = document.getElementById("head");
const search = document.getElementById("search");

function filterRows() {
  const wanted = search.value.toLowerCase().replaceAll(" ", "␣");
  let shown = 0;
  for (const row of document.querySelectorAll("#skip-trigrams tbody tr")) {
    const found = [...row.querySelectorAll("code")].some((token) => token.textContent.toLowerCase().includes(wanted));
    row.hidden = !found || (head.value !== "" && row.dataset.head !== head.value);
    if (!row.hidden) shown += 1;
  }
  const hint = shown === 0 && head.value !== "" ? "; try All heads" : "";
  document.getElementById("matches").textContent = `${shown} ${shown === 1 ? "source" : "sources"}${hint}`;
}

if (head) {
  head.addEventListener("change", filterRows);
  search.addEventListener("input", filterRows);
  filterRows();
}
