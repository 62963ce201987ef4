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

// Tokens are shown with marks for their white space, and with a long run of one character counted, as in ␣×7.
function patternOf(text) {
  // A leading space is part of many tokens. A trailing one after a word is a slip, or a phone's keyboard.
  const marked = text.replaceAll("\\n", "↵").replaceAll("\\t", "⇥").replace(/(?<=\w) +$/, "").replaceAll(" ", "␣");
  const escaped = (part) => part.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const [, opening, run, character] = marked.match(/^(.*?)((\W)\3+)$/u) ?? [];
  const longer = run ? Array.from({ length: 256 }, (_, more) => run.length + more).join("|") : "";
  const counted = run ? `|${escaped(opening + character)}×(?:${longer})(?!\\d)` : "";
  return marked && new RegExp(`(${escaped(marked)}${counted})`, "i");
}

function filterRows() {
  const wanted = patternOf(search.value);
  let shown = 0;
  for (const row of document.querySelectorAll("#skip-trigrams tbody tr")) {
    const matches = [...row.querySelectorAll("code")].filter((token) => markMatches(token, wanted));
    row.hidden = (wanted !== "" && matches.length === 0) || (head.value !== "" && row.dataset.head !== head.value);
    if (!row.hidden) shown += 1;
  }
  document.getElementById("skip-trigrams").closest(".scroll").scrollTop = 0;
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
