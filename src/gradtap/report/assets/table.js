// The table of parameters. It is one stop for Tab, and the arrow keys move within it.

const COLUMNS = [
  { title: "Name", key: "name" },
  { title: "Norm over time" },
  { title: "Peak", key: "peak", format: figure, hint: "The highest norm in the chosen steps" },
  { title: "Rise", key: "rise", format: times, hint: "That peak over the row's median in this run" },
  { title: "At step", key: "peakStep", format: String, hint: "The step of that peak" },
  { title: "Update ÷ weight", key: "update", format: figure, isShown: () => hasRatio("update"), hint: "The highest in the chosen steps" },
  { title: "Surprise", key: "surprise", format: times, isShown: () => hasRatio("surprise"), hint: "The highest in the chosen steps" },
  { title: "Last norm", key: "norm", format: figure },
  { title: "Norm ÷ weight", key: "ratio", format: figure, isShown: () => runs.some((run) => run.latest.some((row) => "ratio" in row)) },
  { title: "Zeros", key: "zeroShare", format: (share) => `${+(100 * share).toFixed(1)}%` },
  { title: "Elements", key: "numel", format: whole },
];

const table = byId("parameters");
const body = table.tBodies[0];
/** By name, the rows on the page and the plots under the open ones. They outlast a sort, and so does the focus. */
const [lines, openings] = [new Map(), new Map()];
/** The row, or the plots under one, that Tab leads to. */
let current = null;

function peakIn(peaks, name, spans) {
  const { norms = [], steps } = peaks?.curve(name, ...spans) ?? {};
  const peak = most(norms.filter((norm) => norm !== null));
  return { peak, peakStep: peak > 0 ? steps[norms.indexOf(peak)] : NaN };
}

let figures = {};

/** A row for every name of any run, with the chosen run's figures in the chosen steps. */
function allRows() {
  const { run, range } = state;
  if (figures.run === run && figures.range === range) return figures.rows;
  const stretch = run.stretch(range);
  const spans = stretch.spansIn(range);
  const spikes = run.events.filter(({ kind }) => kind === "spike");
  const rows = [...new Set([run, ...runs].flatMap((each) => each.rows.names))].map((name) => {
    const at = run.rows.index.get(name);
    const [latest, flags] = [run.latest[at] ?? {}, run.flags[at] ?? []];
    const { peak, peakStep } = peakIn(stretch.norm.rows, name, spans);
    return {
      ...latest, name, flags, peak, peakStep, rise: peak / (run.rows.medians[at] ?? NaN), zeroShare: latest.zeros / latest.numel,
      ...Object.fromEntries(RATIOS.map((ratio) => [ratio, peakIn(stretch[ratio]?.rows, name, spans).peak])),
      // Healthy norms rise far above their median too, above all in the first steps.
      isSpike: flags.includes("spike") && spikes.some(({ first, last }) => first <= peakStep && peakStep <= last),
      words: [name, ...flags.map((flag) => badges[flag])].join(" ").toLowerCase(),
    };
  });
  figures = { run, range, rows };
  return rows;
}

function matchingRows() {
  const { search, sort, descending } = state;
  const terms = search.toLowerCase().split(/[\s*]+/);
  const rows = allRows().filter((row) => terms.every((term) => row.words.includes(term)));
  if (!sort) return rows;
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = sort === "name" ? (a, b) => collator.compare(a.name, b.name) : (a, b) => a[sort] - b[sort];
  const isKnown = (row) => sort === "name" || Number.isFinite(row[sort]);
  return [...rows.filter(isKnown).sort((a, b) => (descending ? compare(b, a) : compare(a, b))), ...rows.filter((row) => !isKnown(row))];
}

function newLine(name) {
  const line = element("tr", null, { className: "row" });
  line.dataset.name = name;
  COLUMNS.forEach(() => element("td", line));
  element("code", line.cells[0]).append(...name.split(/(?<=\.)/).flatMap((part) => [part, element("wbr")]));
  element("span", line.cells[0]);
  element("canvas", line.cells[1]);
  return line;
}

function fillLine(line, row, colours, hidden) {
  const marks = row.flags.map((flag) => element("span", null, { className: `badge ${flag}`, textContent: badges[flag] }));
  line.cells[0].lastChild.replaceChildren(...marks.flatMap((mark) => [" ", mark]));
  drawSparkline(row.name, line.cells[1].firstChild, colours);
  COLUMNS.forEach(({ key, format }, at) => {
    line.cells[at].hidden = hidden[at];
    if (format) setText(line.cells[at], Number.isFinite(row[key]) ? format(row[key]) : "–");
    if (key === "rise") line.cells[at].className = row.isSpike ? "high" : "";
  });
  line.ariaExpanded = String(state.open.has(row.name));
}

function newOpening(name) {
  const opening = element("tr", null, { className: "opening", ariaLabel: `The plots of ${name}` });
  opening.dataset.name = name;
  newPlots(element("td", opening));
  return opening;
}

function drawTable() {
  const { run, open, shown } = state;
  const matching = matchingRows();
  const rows = matching.filter(({ name }, at) => at < shown || open.has(name)); // No sort takes an open row away.
  const names = new Set(rows.map(({ name }) => name));
  const focused = body.contains(document.activeElement);
  for (const name of lines.keys()) if (!names.has(name)) lines.delete(name);
  for (const [name, opening] of openings) {
    if (names.has(name) && open.has(name)) continue;
    clearPlots(opening);
    openings.delete(name);
  }
  const colours = { nonfinite: colour("nonfinite"), runs: runs.map(runColour) };
  const hidden = COLUMNS.map(({ isShown }) => isShown?.() === false);
  arrange(body, rows.flatMap((row) => {
    const line = cached(lines, row.name, () => newLine(row.name));
    fillLine(line, row, colours, hidden);
    return open.has(row.name) ? [line, cached(openings, row.name, () => newOpening(row.name))] : line;
  }));
  for (const opening of openings.values()) opening.cells[0].colSpan = hidden.filter((isHidden) => !isHidden).length;
  makeCurrent(current?.isConnected ? current : lines.get(current?.dataset.name) ?? body.firstElementChild);
  if (focused) current?.focus({ preventScroll: true });

  COLUMNS.forEach(({ key }, at) => {
    table.tHead.rows[0].cells[at].hidden = hidden[at];
    table.tHead.rows[0].cells[at].ariaSort = key && key === state.sort ? (state.descending ? "descending" : "ascending") : null;
  });
  const stretch = run.stretch(state.range);
  const latest = run.latestStep === null ? "" : `, and the last figures of step ${run.latestStep}`;
  setText(byId("table-note"), `${whole(matching.length)} of ${whole(allRows().length)}. Peaks are of steps `
    + `${chosenSteps().join(" to ")}${latest}.${stretch.note(stretch.norm.rows)}`);
  const left = matching.length - rows.length;
  Object.assign(byId("more"), { hidden: !left, textContent: `Show more (${whole(left)} left)` });
  return Promise.all([...openings].map(([name, opening]) => drawParameter(name, opening)));
}

function makeCurrent(row) {
  for (const other of body.rows) other.tabIndex = other === row ? 0 : -1;
  current = row;
}

/** The browser's own scrolling would put the row in the middle, and leave one that is partly in sight as it is. */
function focusRow(row) {
  row?.focus({ preventScroll: true });
  row?.scrollIntoView({ block: "nearest" });
}

function setOpen(name, isOpen) {
  const open = new Set(state.open);
  open[isOpen ? "add" : "delete"](name);
  change({ open });
}

/** The first of the new rows takes the focus, since the button may be gone. */
function showMore() {
  const next = matchingRows()[state.shown].name;
  change({ shown: state.shown * 3 });
  queueMicrotask(() => focusRow(lines.get(next)));
}

for (const { title, key, hint } of COLUMNS) {
  const cell = element("th", table.tHead.rows[0], { scope: "col" });
  const sort = () => change({ sort: key, descending: state.sort === key ? !state.descending : key !== "name" });
  if (key) element("button", cell, { textContent: title, onclick: sort, ...(hint && { title: hint }) });
  else cell.textContent = title;
}

body.addEventListener("focusin", ({ target }) => target.matches("tr") && makeCurrent(target));
body.onclick = ({ target }) => {
  const name = target.closest(".row")?.dataset.name;
  // A reader who drags over a name wants to copy it.
  if (name !== undefined && !(getSelection().toString() && target.contains(getSelection().anchorNode))) setOpen(name, !state.open.has(name));
};
body.onkeydown = (event) => {
  if (!event.target.matches("tr") || event.ctrlKey || event.metaKey || event.altKey) return;
  const [{ name }, all] = [event.target.dataset, [...body.rows]];
  const move = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity }[event.key];
  const isOpen = { Enter: !state.open.has(name), " ": !state.open.has(name), ArrowRight: true, ArrowLeft: false }[event.key];
  if (move) focusRow(all[Math.min(Math.max(all.indexOf(event.target) + move, 0), all.length - 1)]);
  else if (isOpen !== undefined) setOpen(name, isOpen);
  else return;
  event.preventDefault();
};
byId("more").onclick = showMore;
byId("search").oninput = ({ target }) => change({ search: target.value, shown: PAGE });
byId("search").onkeydown = (event) => {
  if (!["ArrowDown", "Enter"].includes(event.key)) return;
  event.preventDefault();
  focusRow(body.firstElementChild);
};

onChange(["search"], () => byId("search").value === state.search || (byId("search").value = state.search));
onChange(["run", "range", "search", "sort", "shown", "open", "screen"], drawTable);
