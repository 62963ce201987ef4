// circuitsvis's attention view, with what it lacks: a head that stays chosen, and a mark where a second copy starts.
(() => {
  // Its arrays are tiny, and compiling a GPU program for each token takes far longer than the sums do.
  globalThis._tfengine?.setBackend("cpu");

  const STYLE = `
    .attention { padding-bottom: 8px; }
    .attention h4 { margin: 8px 0 4px; }
    .attention figure { margin: 0 12px 14px 0 !important; cursor: pointer; }
    .attention figure canvas { display: block; }
    .attention figcaption { display: block; font-size: 12px; line-height: 1.3; text-align: center; }
    .attention .held figcaption { font-weight: 700; text-decoration: underline; }
    .attention .overview { position: relative; flex: none; align-self: flex-start; }
    .attention .overview canvas { display: block; }
    .attention .boundary { position: absolute; left: 0; width: 200px; border-top: 1px dashed #5b6472; }
    .attention .boundary, .attention .second-copy { color: #5b6472; font-size: 11px; pointer-events: none; }
    .attention .boundary { height: 0; line-height: 0; }
    .attention .boundary span { position: absolute; right: 3px; top: -8px; }
    .attention .all-heads { margin-left: 8px; font: inherit; font-weight: normal; }
    @media (max-width: 600px) {
      .attention > div > div { flex-wrap: wrap; }
      .attention .overview + div { margin-left: 0 !important; }
    }`;
  document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));

  const element = (tag, className, textContent = "") => Object.assign(document.createElement(tag), { className, textContent });
  const send = (target, type) => target.dispatchEvent(new MouseEvent(type, { bubbles: true }));

  // circuitsvis forgets a head once the pointer leaves it, and takes up any that it crosses. So it never hears of the
  // real pointer there, and is told only which head to show: the one held by a click, or else the last pointed at.
  function keepChosenHead(view, heads) {
    let [shown, held] = [null, null];
    const headOf = (target) => heads.find((head) => head.contains(target));
    function show(head) {
      if (shown) send(shown, "mouseout");
      if (head) send(head, "mouseover");
      shown = head;
      view.dataset.chosen = head?.dataset.head ?? "";
      for (const other of heads) other.classList.toggle("held", other === held);
    }
    function intercept(type, act) {
      view.addEventListener(type, (event) => {
        if (!event.isTrusted || !(headOf(event.target) || (type === "mouseout" && headOf(event.relatedTarget)))) return;
        event.stopImmediatePropagation();
        act(headOf(event.target), event);
      }, true);
    }
    intercept("mouseover", (head) => held || show(head));
    intercept("mouseout", (head, { target, relatedTarget }) => {
      if (!head) send(target, "mouseout");
      else if (view.contains(relatedTarget) && !headOf(relatedTarget)) send(relatedTarget, "mouseover");
    });
    intercept("click", (head) => {
      held = held === head ? null : head;
      show(held);
    });
    const reset = element("button", "all-heads", "All heads");
    reset.addEventListener("click", () => {
      held = null;
      show(null);
    });
    heads[0].parentElement.previousElementSibling.append(reset);
  }

  function markSecondCopy(view, overview, start) {
    const tokens = view.querySelectorAll(".tokens button");
    tokens[start].before(element("div", "second-copy", "The second copy starts here:"));
    const boundary = element("div", "boundary");
    boundary.append(element("span", "", "second copy ↓"));
    boundary.style.bottom = `${200 * (1 - start / tokens.length)}px`;
    overview.append(boundary);
  }

  window.tlcAttention = (id, properties, secondCopy) => {
    const view = document.getElementById(id);
    new MutationObserver((_, observer) => {
      const heads = [...view.querySelectorAll("figure")];
      if (!heads.length) return;
      observer.disconnect();
      heads.forEach((head, index) => (head.dataset.head = properties.headLabels[index]));
      const overview = view.querySelector("canvas").parentElement;
      overview.className = "overview";
      keepChosenHead(view, heads);
      if (secondCopy !== null) markSecondCopy(view, overview, secondCopy);
    }).observe(view, { childList: true, subtree: true });
    circuitsvis.render(id, circuitsvis.AttentionPatterns, properties);
  };
})();
