// The dashboard's front end. The kernel pushes state (see plots.py); this file only draws it.
// board.py joins it with figure.js and words.js into one module.

const SILENCE_MS = 1500;

/** Unpacks plotly.js once a page, and leaves any other copy of it alone. */
function loadPlotly(model) {
  globalThis.xlaDashPlotly ??= (async () => {
    const bundle = await model.widget_manager.get_model(model.get("bundle"));
    const stream = new Blob([bundle.get("gzipped")]).stream().pipeThrough(new DecompressionStream("gzip"));
    const parts = [
      "const module = {exports: {}}, exports = module.exports, define = undefined;\n",
      await new Response(stream).blob(),
      "\nexport default module.exports;",
    ];
    const url = URL.createObjectURL(new Blob(parts, { type: "text/javascript" }));
    const theirs = globalThis.Plotly;
    const { default: ours } = await import(url);
    globalThis.Plotly = theirs ?? globalThis.Plotly;
    URL.revokeObjectURL(url);
    return ours;
  })();
  return globalThis.xlaDashPlotly;
}

function render({ model, el }) {
  const page = buildPage(model);
  el.append(page.root);
  let Plotly;
  let frame = 0;
  let dragging = false;
  let heardAt = Date.now();

  function draw() {
    frame = 0;
    const runs = [...model.get("settled"), ...model.get("live")].sort((a, b) => a.started - b.started);
    drawWords(model, page, runs);
    // A redraw in the middle of a drag would cancel the zoom.
    if (!Plotly || dragging || !page.root.clientWidth) return;
    const { data, layout } = buildFigure(runs, model.get("words").findings ?? [], model.get("panels"), model.get("axis"), page.plot.clientWidth, themeOf(page.root));
    const isNew = !page.plot.on;
    Plotly.react(page.plot, data, layout, { displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]] });
    if (isNew) page.plot.on("plotly_relayout", askForDetail);
  }

  function askForDetail() {
    const { autorange, range } = page.plot.layout.xaxis;
    model.set("window", autorange ? [] : [model.get("axis"), ...range]);
    model.save_changes();
  }

  const redraw = () => (frame ||= requestAnimationFrame(draw));
  function changed() {
    heardAt = Date.now();
    redraw();
  }
  const events = ["settled", "live", "words", "output", "axis", "ranks_apart"].map((name) => `change:${name}`);
  for (const event of events) model.on(event, changed);

  // Every view of the widget hears of the file, and only the one that asked saves it.
  function save({ file }, [content]) {
    if (!page.awaitsFile) return;
    page.awaitsFile = false;
    const href = URL.createObjectURL(new Blob([content]));
    Object.assign(element("a"), { href, download: file }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
  model.on("msg:custom", save);

  const listeners = new AbortController();
  const { signal } = listeners;
  page.plot.addEventListener("pointerdown", () => (dragging = true), { signal, capture: true });
  document.addEventListener("pointerup", () => dragging && setTimeout(() => ((dragging = false), redraw()), 400), { signal });
  const resizing = new ResizeObserver(redraw);
  resizing.observe(page.root);
  const theming = new MutationObserver(() => setTimeout(redraw, 300));
  for (const node of [document.body, document.documentElement]) theming.observe(node, { attributes: true });

  // Colab drops what the kernel's threads send, but answers a question.
  let askedAt = 0;
  const asking = setInterval(() => {
    const answered = heardAt > askedAt || Date.now() - askedAt > 20 * SILENCE_MS;
    const busy = model.get("live").length || model.get("words").tuning;
    if (busy && answered && Date.now() - heardAt > SILENCE_MS) {
      askedAt = Date.now();
      model.send({ action: "refresh" });
    }
  }, 250);

  loadPlotly(model).then(
    (library) => ((Plotly = library), redraw()),
    (error) => {
      globalThis.xlaDashPlotly = undefined;
      page.root.querySelector("style").remove(); // Shows the still picture in its place.
      page.plot.textContent = `The live plots could not be loaded: ${error}`;
    },
  );
  draw();

  return () => {
    for (const event of events) model.off(event, changed);
    model.off("msg:custom", save);
    listeners.abort();
    resizing.disconnect();
    theming.disconnect();
    clearInterval(asking);
    cancelAnimationFrame(frame);
    Plotly?.purge(page.plot);
  };
}

export default { render };
