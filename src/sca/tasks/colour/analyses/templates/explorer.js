(() => {
  const byId = (name) => document.getElementById(`x-${name}`);
  const { runs, doses } = JSON.parse(byId("data").textContent);
  const [runInput, contextInput, doseInput] = ["run", "context", "dose"].map(byId);
  const saved = history.state?.controls ?? {}; // by page.js
  let run; // the chosen run, unpacked; chances and α are in whole percents

  function element(tag, properties, ...children) {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children);
    return node;
  }
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...[cell].flat())));
  const swatch = (colour) =>
    element("i", { className: "swatch", title: run.colours[colour], style: `background:${run.colours[colour]}` });
  const bar = (percent) => [element("i", { className: "bar", style: `width:${0.4 * percent}%` }), `${percent}%`];

  function drawAnswers(context, dose) {
    const columns = [run.p[context][dose], run.bayes[context], run.null[context]];
    // Rows keep their places while the dose moves.
    const peak = (colour) => Math.max(...[...run.p[context], ...columns].map((chances) => chances[colour]));
    const isTrue = (colour) => run.truth[context][colour] > 0;
    const likely = [...run.colours.keys()].sort((a, b) => peak(b) - peak(a)).filter(peak);
    const shown = [...new Set([...likely.slice(0, 8), ...[...run.colours.keys()].filter(isTrue)])];
    const off = [run.off[context][dose], 0, 0]; // the ideal predictors answer only with colours
    const rest = (chances, i) => Math.max(0, shown.reduce((left, colour) => left - chances[colour], 100 - off[i]));
    const name = (colour) => [swatch(colour), run.colours[colour], isTrue(colour) ? " ✓" : ""];
    byId("answers").replaceChildren(
      row("th", ["answer", "model", "Bayes predictive", "target null"]),
      ...shown.map((colour) => row("td", [name(colour), ...columns.map((chances) => bar(chances[colour]))])),
      row("td", ["other colours", ...columns.map((chances, i) => bar(rest(chances, i)))]),
      row("td", ["not a colour", ...off.map(bar)]),
    );
  }

  function drawAlpha(context, dose) {
    const tokens = run.contexts[context].flatMap(([a, b, y]) => [swatch(a), "?", swatch(b), "=", swatch(y), ","]);
    tokens[tokens.length - 1] = "⏎";
    const cell = (alpha) => {
      const style = `background:rgba(${alpha > 0 ? "178,24,43" : "33,102,172"},${Math.abs(alpha) / 100})`;
      return element("td", { title: `α = ${(alpha / 100).toFixed(2)}`, style });
    };
    const slices = run.alpha[context][dose].map((alphas, slice) =>
      element("tr", {}, element("th", {}, `slice ${slice}`), ...alphas.map(cell)),
    );
    byId("alpha").replaceChildren(...slices.reverse(), row("th", ["", ...tokens]));
  }

  function draw() {
    const [context, dose] = [contextInput.selectedIndex, doseInput.valueAsNumber];
    const clauses = run.contexts[context].map(([a, b, y], index, all) => {
      const query = index === all.length - 1;
      const className = query ? "clause query" : "clause";
      return element("span", { className }, swatch(a), "?", swatch(b), "=", query ? " …" : swatch(y));
    });
    byId("line").replaceChildren(...clauses);
    byId("dose-value").textContent = doses[dose];
    doseInput.setAttribute("aria-valuetext", doses[dose]);
    drawAnswers(context, dose);
    drawAlpha(context, dose);
    byId("widget").style.minHeight = "";
    dispatchEvent(new Event("widgetchange"));
  }

  async function load() {
    const chosen = runInput.selectedIndex;
    const bytes = Uint8Array.from(atob(runs[chosen].data), (character) => character.charCodeAt(0));
    const unpacked = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
    if (chosen !== runInput.selectedIndex) return;
    run = unpacked;
    const context = Math.min(contextInput.value || (saved[contextInput.id] ?? 0), run.ops.length - 1);
    contextInput.replaceChildren(...run.ops.map((op, index) => new Option(`${index + 1}: ${op}`, index)));
    contextInput.selectedIndex = context;
    contextInput.oninput = doseInput.oninput = draw;
    draw();
  }

  runInput.append(...runs.map(({ name }, index) => new Option(name, index)));
  runInput.selectedIndex = Math.min(saved[runInput.id] ?? 0, runs.length - 1);
  doseInput.max = doses.length - 1;
  doseInput.value = saved[doseInput.id] ?? 0;
  runInput.oninput = load;
  load();
})();
