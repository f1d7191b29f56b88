// The table of parameters. It is one stop for Tab, and the arrow keys move within it.

const hasRatio = (ratio) => runs.some((run) => run.whole[ratio]);
const COLUMNS = [
  { title: "Name", key: "name" },
  { title: "Norm over time" },
  { title: "Peak", key: "peak", format: figure, hint: "The highest norm in the chosen steps" },
  { title: "Rise", key: "rise", format: times, hint: "That peak over the row's median in this run" },
  { title: "At step", key: "peakStep", format: String, hint: "The step of that peak" },
  hasRatio("update") && { title: "Update ÷ weight", key: "update", format: figure, hint: "The highest in the chosen steps" },
  hasRatio("surprise") && { title: "Surprise", key: "surprise", format: times, hint: "The highest in the chosen steps" },
  { title: "Last norm", key: "norm", format: figure },
  runs.some((run) => run.latest.some((row) => "ratio" in row)) && { title: "Norm ÷ weight", key: "ratio", format: figure },
  { title: "Zeros", key: "zeroShare", format: (share) => `${+(100 * share).toFixed(1)}%` },
  { title: "Elements", key: "numel", format: whole },
].filter(Boolean);

/** A rise from here on is marked. It is what makes a spike of the total norm. */
const HIGH_RISE = 5;

const table = byId("parameters");
const body = table.tBodies[0];
/** By name, the rows on the page and the plots under the open ones. They outlast a sort, and so does the focus. */
const [lines, openings] = [new Map(), new Map()];
let currentName = null;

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
  const rows = [...new Set([run, ...runs].flatMap((each) => each.rows.names))].map((name) => {
    const at = run.rows.index.get(name);
    const [latest, flags] = [run.latest[at] ?? {}, run.flags[at] ?? []];
    const { peak, peakStep } = peakIn(stretch.norm.rows, name, spans);
    return {
      ...latest, name, flags, peak, peakStep, rise: peak / (run.rows.medians[at] ?? NaN), zeroShare: latest.zeros / latest.numel,
      ...Object.fromEntries(RATIOS.map((ratio) => [ratio, peakIn(stretch[ratio]?.rows, name, spans).peak])),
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
  element("canvas", line.cells[1]);
  return line;
}

function fillLine(line, row, colours) {
  const marks = row.flags.map((flag) => element("span", null, { className: `badge ${flag}`, textContent: badges[flag] }));
  line.cells[0].replaceChildren(line.cells[0].firstChild, ...marks.flatMap((mark) => [" ", mark]));
  drawSparkline(row.name, line.cells[1].firstChild, colours);
  COLUMNS.forEach(({ key, format }, at) => {
    if (format) line.cells[at].textContent = Number.isFinite(row[key]) ? format(row[key]) : "–";
    if (key === "rise") line.cells[at].className = row.rise >= HIGH_RISE ? "high" : "";
  });
  line.ariaExpanded = String(state.open.has(row.name));
}

function newOpening() {
  const opening = element("tr");
  element("div", element("td", opening, { colSpan: COLUMNS.length }), { className: "plots" });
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
    clearPlots(opening.querySelector(".plots"));
    openings.delete(name);
  }
  const colours = { nonfinite: colour("nonfinite"), runs: runs.map(runColour) };
  body.replaceChildren(...rows.flatMap((row) => {
    if (!lines.has(row.name)) lines.set(row.name, newLine(row.name));
    if (open.has(row.name) && !openings.has(row.name)) openings.set(row.name, newOpening());
    fillLine(lines.get(row.name), row, colours);
    return [lines.get(row.name), openings.get(row.name) ?? []].flat();
  }));
  makeCurrent(lines.get(currentName) ?? body.firstElementChild);
  if (focused) lines.get(currentName)?.focus({ preventScroll: true });

  COLUMNS.forEach(({ key }, at) => {
    table.tHead.rows[0].cells[at].ariaSort = key && key === state.sort ? (state.descending ? "descending" : "ascending") : null;
  });
  const stretch = run.stretch(state.range);
  const latest = run.latestStep === null ? "" : `, and the last figures of step ${run.latestStep}`;
  byId("table-note").textContent = `${whole(matching.length)} of ${whole(allRows().length)}. Peaks are of steps `
    + `${chosenSteps().join(" to ")}${latest}.${stretch.note(stretch.norm.rows)}`;
  const left = matching.length - rows.length;
  Object.assign(byId("more"), { hidden: !left, textContent: `Show more (${whole(left)} left)` });
  return Promise.all([...openings].map(([name, opening]) => drawParameter(name, opening.querySelector(".plots"))));
}

function makeCurrent(line) {
  for (const other of lines.values()) other.tabIndex = other === line ? 0 : -1;
  currentName = line?.dataset.name ?? null;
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
  queueMicrotask(() => lines.get(next).focus());
}

for (const { title, key, hint } of COLUMNS) {
  const cell = element("th", table.tHead.rows[0], { scope: "col" });
  const sort = () => change({ sort: key, descending: state.sort === key ? !state.descending : key !== "name" });
  if (key) element("button", cell, { textContent: title, onclick: sort, ...(hint && { title: hint }) });
  else cell.textContent = title;
}

body.addEventListener("focusin", ({ target }) => target.matches(".row") && makeCurrent(target));
body.onclick = ({ target }) => {
  const name = target.closest(".row")?.dataset.name;
  // A reader who drags over a name wants to copy it.
  if (name !== undefined && !(getSelection().toString() && target.contains(getSelection().anchorNode))) setOpen(name, !state.open.has(name));
};
body.onkeydown = (event) => {
  if (!event.target.matches(".row") || event.ctrlKey || event.metaKey || event.altKey) return;
  const [{ name }, all] = [event.target.dataset, [...body.querySelectorAll(".row")]];
  const move = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity }[event.key];
  const isOpen = { Enter: !state.open.has(name), " ": !state.open.has(name), ArrowRight: true, ArrowLeft: false }[event.key];
  if (move) all[Math.min(Math.max(all.indexOf(event.target) + move, 0), all.length - 1)].focus();
  else if (isOpen !== undefined) setOpen(name, isOpen);
  else return;
  event.preventDefault();
};
byId("more").onclick = showMore;
byId("search").oninput = ({ target }) => change({ search: target.value, shown: PAGE });
byId("search").onkeydown = (event) => {
  if (!["ArrowDown", "Enter"].includes(event.key)) return;
  event.preventDefault();
  body.firstElementChild?.focus();
};

follow(["run", "range", "search", "sort", "shown", "open", "screen"], drawTable);
