(() => {
  const tables = JSON.parse(document.getElementById("tables").textContent);
  const selectAll = (selector) => [...document.querySelectorAll(selector)];
  const folds = selectAll("details");

  async function createObjectUrl(base64, type) {
    const response = await fetch(`data:application/gzip;base64,${base64}`);
    const contents = response.body.pipeThrough(new DecompressionStream("gzip"));
    return URL.createObjectURL(await new Response(contents, { headers: { "Content-Type": type } }).blob());
  }

  // The scroll offset can be restored only if each fold and widget has the height that it had.
  function saveState() {
    const controls = Object.fromEntries(selectAll("select, input").map(({ id, value }) => [id, value]));
    const heights = Object.fromEntries(selectAll(".widget").map(({ id, offsetHeight }) => [id, offsetHeight]));
    history.replaceState({ open: folds.map((fold) => fold.open), controls, heights, scrollY }, "");
  }

  function restoreFolds(open) {
    folds.forEach((fold, index) => (fold.open = open[index]));
  }

  function openTarget(hash) {
    const target = document.getElementById(decodeURIComponent(hash.slice(1)));
    const ownFold = target?.matches("section") ? target.querySelector("details") : null;
    for (const fold of folds) fold.open ||= fold === ownFold || fold.contains(target);
    return target;
  }

  function applyState(state) {
    if (state) {
      restoreFolds(state.open);
      scrollTo(0, state.scrollY);
    } else {
      openTarget(location.hash)?.scrollIntoView();
    }
    saveState();
  }

  for (const image of selectAll("img[data-svg]")) {
    createObjectUrl(image.dataset.svg, "image/svg+xml").then((url) => (image.src = url));
  }
  for (const button of selectAll(".downloads button")) {
    button.onclick = async () => {
      const { table, figure, csv, file } = button.dataset;
      const svg = figure && button.closest("figure").querySelector("img").dataset.svg;
      const href = await createObjectUrl(svg ?? csv ?? tables[table], svg ? "image/svg+xml" : "text/csv");
      Object.assign(document.createElement("a"), { href, download: file ?? button.textContent }).click();
    };
  }

  const initialState = history.state;
  history.scrollRestoration = "manual"; // a browser's own runs before the folds are open
  for (const widget of selectAll(".widget")) widget.style.minHeight = `${initialState?.heights[widget.id] ?? 0}px`;
  applyState(initialState);
  addEventListener("load", () => initialState && applyState(initialState)); // after any scroll to the fragment
  addEventListener("popstate", ({ state }) => applyState(state));
  for (const type of ["toggle", "scrollend", "click", "widgetchange"]) addEventListener(type, saveState, true);
  addEventListener("beforeprint", () => {
    const open = folds.map((fold) => fold.open);
    restoreFolds(folds.map(() => true));
    addEventListener("afterprint", () => restoreFolds(open), { once: true });
  });
})();
