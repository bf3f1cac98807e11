// The plots, as a figure for plotly.js. Text from a run is always escaped.

/**
 * @typedef {{panel: string, rank: number | null, band: string | null, hover: string[] | null,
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
const MOST_MARKS = 5;
const ROW_HEIGHT = 178;
const TWO_COLUMNS_FROM = 620;

const escaped = (text) => text.replace(/[&<>$]/g, (character) => `&#${character.charCodeAt(0)};`);

/** @param {DataView} view */
const floats = (view) => new Float32Array(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));

function themeOf(root) {
  const text = getComputedStyle(root).color;
  const dark = Number(text.match(/[\d.]+/)?.[0]) > 127;
  return { text, faint: dark ? "#a5adb8" : "#5f6773", grid: dark ? "#ffffff1f" : "#00000014", paper: dark ? "#24272c" : "#fff" };
}

/** @param {Run} run @param {Trace} trace */
function lineFor(run, trace, axis, unit, underneath) {
  const y = floats(trace.y).map((value) => value / unit.size);
  const name = escaped(trace.band ? `${run.name}, ${trace.band} of ${run.ranks} ranks` : trace.rank === null ? run.name : `${run.name}, rank ${trace.rank}`);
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
    if (trace.band === "low" || trace.band === "high") {
      const fill = trace.band === "high" ? "tonexty" : "none";
      return { ...common, mode: "lines", line: { width: 0 }, fill, fillcolor: `${run.colour}40`, hovertemplate };
    }
    return { ...common, mode: y.length < 12 && !unit.suffix ? "lines+markers" : y.length > 1 ? "lines" : "markers", hovertemplate };
  }
  // Stems, because a bar one step wide vanishes in a long run.
  const stems = { type: "percent", symmetric: false, value: 0, valueminus: 100, width: 0, thickness: 1.5, color: run.colour };
  const hovertemplate = `<b>%{meta[0]}</b><br>${where}: %{text}<extra></extra>`;
  return { ...common, mode: "markers", error_y: stems, text: trace.hover.map(escaped), hovertemplate };
}

/** @param {Run[]} runs */
function buildFigure(runs, findings, titles, axis, width, theme) {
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

    if (!own.length) data.push({ type: "scatter", x: [], y: [], xaxis: `x${id}`, yaxis: `y${id}` }); // Or plotly drops the grid.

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

    const marks = findings.map((finding, at) => ({ ...finding, number: at + 1 })).filter((f) => f.panel === panel && f[axis] !== null);
    marks.slice(0, MOST_MARKS).forEach((finding, level) => {
      const [x, xref, yref] = [finding[axis], `x${id}`, `y${id} domain`];
      layout.shapes.push({ type: "line", xref, yref, x0: x, x1: x, y0: 0, y1: 1, line: { color: theme.faint, width: 1, dash: "dot" } });
      layout.annotations.push({
        text: `<b>${finding.number}</b>`, hovertext: finding.code, x, xref, yref, y: 1, yanchor: "top", yshift: -19 * level,
        showarrow: false, width: 12, borderpad: 1, bgcolor: theme.text, font: { color: theme.paper, size: 10 },
      });
    });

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
