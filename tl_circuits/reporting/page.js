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
