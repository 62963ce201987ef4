// The controls of the skip-trigram table.
const head = document.getElementById("head");
const search = document.getElementById("search");

// Shows the token with each match marked, and says whether it has one.
function markMatches(token, wanted) {
  const text = token.textContent;
  const pieces = wanted ? text.split(wanted) : [text];  // The pattern has a group, so every second piece is a match.
  if (pieces.length > 1 || token.firstElementChild) {
    const marked = (piece) => Object.assign(document.createElement("mark"), { textContent: piece });
    token.replaceChildren(...pieces.map((piece, index) => (index % 2 ? marked(piece) : piece)));
  }
  return pieces.length > 1;
}

function filterRows() {
  // A leading space is part of many tokens. A trailing one is a slip, or a phone's keyboard.
  const typed = (search.value.trimEnd() || search.value).replaceAll(" ", "␣");
  const wanted = typed && new RegExp(`(${typed.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  let shown = 0;
  for (const row of document.querySelectorAll("#skip-trigrams tbody tr")) {
    const matches = [...row.querySelectorAll("code")].filter((token) => markMatches(token, wanted));
    row.hidden = (typed !== "" && matches.length === 0) || (head.value !== "" && row.dataset.head !== head.value);
    if (!row.hidden) shown += 1;
  }
  const hint = shown === 0 && head.value !== "" ? "; try All heads" : "";
  document.getElementById("matches").textContent = `${shown} ${shown === 1 ? "row" : "rows"}${hint}`;
}

if (head) {
  head.addEventListener("change", filterRows);
  search.addEventListener("input", filterRows);
  // After Back, the browser fills the controls in again once the page has loaded, and fires no event for it.
  addEventListener("pageshow", () => setTimeout(filterRows));
  filterRows();
}
