// The dashboard's front end. The kernel pushes state (see plots.py); this file only draws it.
// Text from a run is always set through textContent or escaped, never parsed as markup.

/**
 * @typedef {{panel: string, rank: number | null, hover: string[] | null,
 *            steps: DataView, time: DataView, y: DataView}} Trace
 * @typedef {{name: string, started: number, colour: string, symbol: number, ranks: number, steps: number,
 *            seconds: number, limits: Record<string, number | null>,
 *            captions: Record<string, string | null>, traces: Trace[]}} Run
 */

const METRIC = "metric:";
const MEMORY_PANELS = ["host", "device"];
const BYTE_UNITS = [" GiB", " MiB", " KiB", " B"].map((suffix, index) => ({ suffix, size: 1024 ** (3 - index) }));
const SYMBOLS = ["circle", "diamond", "square", "triangle-up", "x", "star"];
const DASHES = ["solid", "dot", "dash", "dashdot", "longdash", "longdashdot"];
const ROW_HEIGHT = 178;
const TWO_COLUMNS_FROM = 620;
const SILENCE_MS = 1500;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const escaped = (text) => text.replace(/[&<>$]/g, (character) => `&#${character.charCodeAt(0)};`);

/** @param {DataView} view */
const floats = (view) => new Float32Array(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));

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

function themeOf(root) {
  const text = getComputedStyle(root).color;
  const dark = Number(text.match(/[\d.]+/)?.[0]) > 127;
  return { text, faint: dark ? "#a5adb8" : "#5f6773", grid: dark ? "#ffffff1f" : "#00000014", paper: dark ? "#24272c" : "#fff" };
}

/** @param {Run} run @param {Trace} trace */
function lineFor(run, trace, axis, unit, underneath) {
  const y = floats(trace.y).map((value) => value / unit.size);
  const name = escaped(trace.rank === null ? run.name : `${run.name}, rank ${trace.rank}`);
  const where = axis === "steps" ? "step %{x:,.0f}" : "%{x:,.1f} s";
  const common = {
    type: "scatter",
    x: floats(trace[axis]),
    y,
    meta: [name, trace.panel],
    // Equal losses would hide each other, so the one underneath is wider.
    line: { color: run.colour, width: underneath && trace.panel === "loss" ? 4 : 1.8, dash: DASHES[(trace.rank ?? 0) % DASHES.length] },
    marker: { color: run.colour, size: 6, symbol: SYMBOLS[run.symbol] },
  };
  if (!trace.hover) {
    const hovertemplate = `<b>%{meta[0]}</b><br>${where}: %{y:,.4~r}${unit.suffix}<extra></extra>`;
    return { ...common, mode: y.length < 12 && !unit.suffix ? "lines+markers" : y.length > 1 ? "lines" : "markers", hovertemplate };
  }
  // Stems, because a bar one step wide vanishes in a long run.
  const stems = { type: "percent", symmetric: false, value: 0, valueminus: 100, width: 0, thickness: 1.5, color: run.colour };
  const hovertemplate = `<b>%{meta[0]}</b><br>${where}: %{text}<extra></extra>`;
  return { ...common, mode: "markers", error_y: stems, text: trace.hover.map(escaped), hovertemplate };
}

/** @param {Run[]} runs */
function buildFigure(runs, titles, axis, width, theme) {
  const panels = [...new Set([...Object.keys(titles), ...runs.flatMap((run) => run.traces.map((t) => t.panel))])];
  const columns = width >= TWO_COLUMNS_FROM ? 2 : 1;
  const rows = Math.ceil(panels.length / columns);
  const margin = { l: 62, r: 12, t: 26, b: 38 };
  const height = rows * ROW_HEIGHT + 20;
  const gapX = 74 / (width - margin.l - margin.r);
  const gapY = 52 / (height - margin.t - margin.b);
  const reach = Math.max(1, ...runs.map((run) => (axis === "steps" ? run.steps + 1 : run.seconds)));
  const latest = runs.at(-1);
  const data = [];
  const layout = {
    width, height, margin,
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: theme.paper, font: { color: theme.text } },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    font: { color: theme.faint, size: 11, family: "system-ui, sans-serif" },
    modebar: { bgcolor: "#0000", color: theme.faint, activecolor: theme.text },
    uirevision: axis, // Keeps the user's zoom until the axis changes.
    annotations: [],
    shapes: [],
  };

  panels.forEach((panel, index) => {
    const id = index ? String(index + 1) : "";
    const [column, row] = [index % columns, Math.floor(index / columns)];
    const cellX = (1 - gapX * (columns - 1)) / columns;
    const cellY = (1 - gapY * (rows - 1)) / rows;
    const [left, top] = [column * (cellX + gapX), 1 - row * (cellY + gapY)];
    const own = runs.flatMap((run) => run.traces.filter((t) => t.panel === panel).map((trace) => [run, trace]));
    const peak = Math.max(0, ...own.map(([, t]) => floats(t.y).reduce((a, b) => (b > a ? b : a), 0)));
    const memory = MEMORY_PANELS.includes(panel);
    const unit = (memory && BYTE_UNITS.find(({ size }) => peak >= size)) || { size: 1, suffix: "" };
    for (const [run, trace] of own) data.push({ ...lineFor(run, trace, axis, unit, run === runs[0] && run !== latest), xaxis: `x${id}`, yaxis: `y${id}` });

    const style = { gridcolor: theme.grid, zeroline: false, nticks: 6 };
    layout[`xaxis${id}`] = {
      ...style,
      domain: [left, Math.min(1, left + cellX)],
      anchor: `y${id}`,
      matches: index ? "x" : undefined,
      autorange: true,
      autorangeoptions: { minallowed: -0.015 * reach, maxallowed: 1.015 * reach, include: [0, reach] },
      showline: true,
      linecolor: theme.grid,
      title: index >= panels.length - columns ? { text: axis === "steps" ? "step" : "seconds", standoff: 4 } : undefined,
    };
    const yaxis = { ...style, domain: [Math.max(0, top - cellY), top], anchor: `x${id}`, fixedrange: true, ticksuffix: unit.suffix };
    if (memory || !own.length) yaxis.range = [0, (1.12 * peak) / unit.size || 1];
    if (panel === "compiles") Object.assign(yaxis, { range: [0, Math.max(peak, 2) * 1.15], dtick: Math.ceil(Math.max(peak, 1) / 4) });
    if (!own.length) yaxis.showticklabels = false;
    layout[`yaxis${id}`] = yaxis;

    // A limit far above the data would flatten it, so it is drawn once it comes near.
    const limit = latest?.limits[panel];
    if (limit && peak > 0.4 * limit) {
      const y = limit / unit.size;
      yaxis.range = [0, Math.max(yaxis.range[1], 1.08 * y)];
      const line = { color: theme.faint, width: 1, dash: "dash" };
      layout.shapes.push({ type: "line", xref: `x${id} domain`, yref: `y${id}`, x0: 0, x1: 1, y0: y, y1: y, line });
    }

    const title = titles[panel] ?? panel.slice(METRIC.length);
    const room = Math.floor((cellX * (width - margin.l - margin.r)) / 5.6) - title.length - 6;
    const caption = latest?.captions[panel] ?? "";
    const short = caption.length > room ? `${caption.slice(0, Math.max(room, 0))}…` : caption;
    layout.annotations.push({
      text: `<span style="color:${theme.text};font-size:13px"><b>${escaped(title)}</b></span>  ${escaped(short)}`,
      hovertext: short === caption ? undefined : escaped(caption),
      xref: "paper", yref: "paper", x: left, y: top, xanchor: "left", yanchor: "bottom", showarrow: false,
    });
  });
  return { data, layout };
}

/** `code` in a message is set in code type. */
const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));

function drawTable(board) {
  const head = element("tr", "", ...board.columns.map((column) => element("th", "", column)));
  const rows = board.rows.map((cells, index) => {
    const row = element("tr", "", ...cells.map((cell) => element("td", "", cell)));
    const swatch = element("span", "xd-swatch");
    swatch.style.background = board.colours[index];
    row.firstChild.prepend(swatch);
    return row;
  });
  return element("table", "", element("thead", "", head), element("tbody", "", ...rows));
}

/** A histogram of the batches' lengths, with a line at each bucket's edge. */
function drawPlan({ text, lengths, edges }) {
  const reach = 1.04 * Math.max(...edges);
  const width = Math.ceil(reach / 90);
  const bins = new Map();
  for (const [length, count] of lengths) bins.set(Math.ceil(length / width), (bins.get(Math.ceil(length / width)) ?? 0) + count);
  const tallest = Math.max(...bins.values());
  const mark = (className, at, style, ...label) => {
    const node = element("span", className, ...label);
    Object.assign(node.style, { right: `${100 - (100 * at) / reach}%` }, style);
    return node;
  };
  const bars = [...bins].map(([bin, count]) => mark("xd-bin", bin * width, { width: `${(90 * width) / reach}%`, height: `${(70 * count) / tallest}%` }));
  const chart = element("span", "xd-histogram", ...bars, ...edges.map((edge) => mark("xd-edge", edge, {}, String(edge))));
  chart.title = "Batch lengths, and the edges that they are padded to";
  return element("p", "xd-plan", element("span", "", text), chart);
}

function drawMessages(board) {
  return [
    ...(board.hint ? [element("p", "xd-note", board.hint)] : []),
    ...(board.error ? [element("pre", "xd-error", board.error)] : []),
    ...(board.findings ?? []).map(({ code, message, fix }) =>
      element("p", "xd-finding", element("span", "xd-code", code), ...withCode(message), " ", element("b", "", ...withCode(fix))),
    ),
    ...(board.plan ? [drawPlan(board.plan)] : []),
    ...(board.notes ?? []).map((note) => element("p", "xd-note", ...withCode(note))),
  ];
}

/** Replaces children only when they differ, so that a selection survives refreshes. */
function fill(parent, ...children) {
  const same = children.length === parent.childNodes.length && children.every((c, i) => c.isEqualNode(parent.childNodes[i]));
  if (!same) parent.replaceChildren(...children);
}

function buildPage(model) {
  const choose = (name, value) => {
    model.set(name, value);
    if (name === "axis") model.set("window", []);
    model.save_changes();
  };
  const button = (label, onclick) => Object.assign(element("button", "", label), { type: "button", onclick });
  const page = {
    status: element("div", "xd-status"),
    bar: element("div", "xd-bar"),
    axes: ["steps", "time"].map((axis) => button(axis, () => choose("axis", axis))),
    ranks: button("ranks apart", () => choose("ranks_apart", !model.get("ranks_apart"))),
    plot: element("div", "xd-plot"),
    messages: element("div", "xd-messages"),
    table: element("div", "xd-table"),
    log: element("pre", "xd-log"),
    patches: element("dl", "xd-patches"),
  };
  page.log.tabIndex = page.table.tabIndex = 0;
  page.plot.setAttribute("role", "img");
  page.plot.setAttribute("aria-label", "Plots of host RAM, device memory, compiles and loss. The table below has the figures.");
  page.logPane = Object.assign(element("details", "", element("summary", "", "Output"), page.log), { open: true });
  page.patchPane = element("details", "", element("summary", "", "Patches applied"), page.patches);
  page.root = element(
    "div",
    "xd-root tex2jax_ignore mathjax_ignore",
    element("style", "", `.xd-still-${model.get("key")} { display: none }`),
    element("div", "xd-head", page.status, element("div", "xd-switch", page.ranks, ...page.axes)),
    element("div", "xd-progress", page.bar),
    page.plot, page.messages, page.table, page.logPane, page.patchPane,
  );
  // The notebook would take Enter and Space as its own shortcuts.
  page.root.dataset.lmSuppressShortcuts = "true";
  return page;
}

function drawWords(model, page, runs) {
  const board = model.get("board");
  const [activity, ...details] = board.status ?? ["No runs yet"];
  page.root.dataset.state = board.state ?? "empty";
  fill(page.status, element("b", "xd-activity", activity), ...details.map((part) => element("span", "", part)));
  page.bar.style.width = `${100 * (board.state === "finished" ? 1 : (board.progress ?? 0))}%`;
  for (const button of page.axes) button.setAttribute("aria-pressed", button.textContent === model.get("axis"));
  page.ranks.setAttribute("aria-pressed", model.get("ranks_apart"));
  page.ranks.hidden = !runs.some((run) => run.ranks > 1);
  fill(page.messages, ...drawMessages(board));
  fill(page.table, ...(board.rows ? [drawTable(board)] : []));

  const patches = Object.entries(board.patches ?? {});
  page.patchPane.hidden = !patches.length;
  fill(page.patches, ...patches.flatMap(([name, reason]) => [element("dt", "", name), element("dd", "", reason)]));

  const { log } = page;
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
  page.logPane.hidden = !model.get("output");
  fill(log, new Text(model.get("output")));
  if (atEnd) log.scrollTop = log.scrollHeight;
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
    const { data, layout } = buildFigure(runs, model.get("panels"), model.get("axis"), page.plot.clientWidth, themeOf(page.root));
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
  const events = ["settled", "live", "board", "output", "axis", "ranks_apart"].map((name) => `change:${name}`);
  for (const event of events) model.on(event, changed);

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
    const busy = model.get("live").length || model.get("board").tuning;
    if (busy && answered && Date.now() - heardAt > SILENCE_MS) {
      askedAt = Date.now();
      model.send("refresh");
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
    listeners.abort();
    resizing.disconnect();
    theming.disconnect();
    clearInterval(asking);
    cancelAnimationFrame(frame);
    Plotly?.purge(page.plot);
  };
}

export default { render };
