// Everything around the plots. Text from a run is always set as text, never parsed as markup.

const DOWNLOADS = { html: "HTML", csv: "CSV", md: "Markdown" };

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const button = (label, onclick) => Object.assign(element("button", "", label), { type: "button", onclick });

/** `code` in a message is set in code type. */
const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));

/** The page hears its clicks, so that a refresh can keep a button that has not changed. */
function actionButton(label, request) {
  const node = button(label, null);
  node.dataset.request = JSON.stringify(request);
  return node;
}

function drawTable(board) {
  const head = element("tr", "", ...board.columns.map((column) => element("th", "", column)));
  const rows = board.rows.map((cells, index) => {
    const row = element("tr", "", ...cells.map((cell) => element("td", "", cell)));
    const swatch = element("span", "xd-swatch");
    swatch.style.background = board.colours[index];
    row.firstChild.prepend(swatch);
    if (board.paths) {
      const menu = actionButton("⋯", { action: "menu", path: board.paths[index], name: cells[0] });
      row.firstChild.prepend(Object.assign(menu, { ariaLabel: `Change ${cells[0]}` }));
    }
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

function drawFinding({ code, message, fix, where, source, options }, number, canRerun) {
  const rerun = options && canRerun ? actionButton(`Rerun with ${options}`, { action: "fix", code, options }) : "";
  return element(
    "div",
    "xd-finding",
    element("div", "", element("span", "xd-number", String(number)), element("span", "xd-code", code), ...withCode(message)),
    where ? element("div", "xd-where", Object.assign(element("span", "", where.replace(/^\/[^,]*\//, "")), { title: where }), " ", element("code", "", source ?? "")) : "",
    element("div", "xd-fix", element("b", "", ...withCode(fix)), rerun),
  );
}

/** Rename, hide and delete. Not by `prompt` or `confirm`, which a notebook's frame may block. */
function drawMenu({ path, name }, send, close) {
  const field = Object.assign(element("input"), { value: name, ariaLabel: "Name" });
  const act = (action) => () => (send({ action, path, name: field.value }), close());
  const remove = button("Delete", () => {
    remove.textContent = "Delete it for good, with the weights and checkpoints in its folder";
    remove.onclick = act("delete");
  });
  field.onkeydown = (event) => void (event.key === "Enter" && act("rename")());
  return [field, button("Rename", act("rename")), button("Hide", act("hide")), remove, button("Close", close)];
}

function fillTerms(pane, list, terms) {
  const entries = Object.entries(terms ?? {});
  pane.hidden = !entries.length;
  fill(list, ...entries.flatMap(([name, words]) => [element("dt", "", name), element("dd", "", words)]));
}

function drawMessages(board) {
  return [
    ...(board.hint ? [element("p", "xd-note", board.hint)] : []),
    ...(board.findings ?? []).map((finding, index) => drawFinding(finding, index + 1, board.can_rerun)),
    ...(board.error ? [element("pre", "xd-error", board.error)] : []),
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
  const page = {
    status: element("div", "xd-status"),
    bar: element("div", "xd-bar"),
    axes: ["steps", "time"].map((axis) => button(axis, () => choose("axis", axis))),
    ranks: button("ranks apart", () => choose("ranks_apart", !model.get("ranks_apart"))),
    plot: element("div", "xd-plot"),
    messages: element("div", "xd-messages"),
    table: element("div", "xd-table"),
    log: element("pre", "xd-log"),
    menu: element("div", "xd-menu"),
    contrasts: element("div", "xd-contrasts"),
    earlier: element("div", "xd-contrasts"),
    files: element("div", "xd-files"),
    ram: element("dl", "xd-terms"),
    patches: element("dl", "xd-terms"),
  };
  page.log.tabIndex = page.table.tabIndex = 0;
  page.plot.setAttribute("role", "img");
  page.plot.setAttribute("aria-label", "Plots of host RAM, device memory, compiles and loss. The table below has the figures.");
  page.logPane = Object.assign(element("details", "", element("summary", "", "Output"), page.log), { open: true });
  page.earlierPane = element("details", "", element("summary", "", "The other comparisons"), page.earlier);
  page.ramPane = element("details", "", element("summary", "", "Host RAM in detail"), page.ram);
  page.patchPane = element("details", "", element("summary", "", "Patches applied"), page.patches);
  page.root = element(
    "div",
    "xd-root tex2jax_ignore mathjax_ignore",
    element("style", "", `.xd-still-${model.get("key")} { display: none }`),
    element("div", "xd-head", page.status, element("div", "xd-switch", page.ranks, ...page.axes)),
    element("div", "xd-progress", page.bar),
    page.plot, page.messages, page.table, page.menu, page.contrasts, page.earlierPane, page.logPane, page.ramPane, page.patchPane, page.files,
  );
  // The notebook would take Enter and Space as its own shortcuts.
  page.root.dataset.lmSuppressShortcuts = "true";
  page.root.addEventListener("click", ({ target }) => {
    if (!target.dataset.request) return;
    const request = JSON.parse(target.dataset.request);
    page.awaitsFile ||= request.action === "download";
    if (request.action !== "menu") return model.send(request);
    page.menu.replaceChildren(...drawMenu(request, (message) => model.send(message), () => page.menu.replaceChildren()));
    page.menu.firstChild.focus();
  });
  return page;
}

function drawWords(model, page, runs) {
  const board = model.get("words");
  const [activity, ...details] = board.status ?? ["No runs yet"];
  page.root.dataset.state = board.state ?? "empty";
  fill(page.status, element("b", "xd-activity", activity), ...details.map((part) => element("span", "", part)));
  page.bar.style.width = `${100 * (board.state === "finished" ? 1 : (board.progress ?? 0))}%`;
  for (const button of page.axes) button.setAttribute("aria-pressed", button.textContent === model.get("axis"));
  page.ranks.setAttribute("aria-pressed", model.get("ranks_apart"));
  page.ranks.hidden = !runs.some((run) => run.ranks > 1);
  fill(page.messages, ...drawMessages(board));
  fill(page.table, ...(board.rows ? [drawTable(board)] : []));

  const contrasts = (board.contrasts ?? []).map((words) => element("p", "", ...withCode(words)));
  fill(page.contrasts, ...contrasts.slice(-1));
  fill(page.earlier, ...contrasts.slice(0, -1));
  page.earlierPane.hidden = contrasts.length < 2;
  fillTerms(page.ramPane, page.ram, board.ram);
  fillTerms(page.patchPane, page.patches, board.patches);
  const downloads = Object.entries(DOWNLOADS).map(([suffix, label]) => actionButton(label, { action: "download", suffix }));
  fill(
    page.files,
    ...(board.paths?.length ? [element("span", "", "Download"), ...downloads] : []),
    ...(board.hidden ? [actionButton(`Show ${board.hidden} hidden`, { action: "unhide" })] : []),
  );

  const { log } = page;
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
  page.logPane.hidden = !model.get("output");
  fill(log, new Text(model.get("output")));
  if (atEnd) log.scrollTop = log.scrollHeight;
}
