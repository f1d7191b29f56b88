// Draws what summary.py put into #data. Names are set with textContent, or go through `plain` on their way to Plotly.
"use strict";

const COLOURS = ["#2463c9", "#12998a", "#a24bc4", "#8a6d1f", "#d6569a", "#4b5666", "#5c9e1e", "#39a9dc"];
const MARKS = { spike: "#e08a00", nonfinite: "#d92626", overflow: "#8c96a5" };
const PAGE = 100;

const byId = (id) => document.getElementById(id);
const { runs, badges } = JSON.parse(byId("data").textContent);
const state = { run: runs[0], relative: false, sort: null, descending: false, shown: PAGE };

// Data

/** The reading side of thinning.Peaks. */
class Peaks {
  constructor({ names, spans, values, marks }) {
    this.names = names;
    this.spans = spans;
    this.index = new Map(names.map((name, at) => [name, at]));
    this.values = new Float32Array(decode(values));
    this.marks = new Uint32Array(decode(marks));
  }

  /** For each span: its highest norm or null, that norm's step, and whether the span has one that is not finite. */
  curve(name) {
    const at = this.index.get(name);
    const cut = (table) => (at === undefined ? [] : table.subarray(at * this.spans, (at + 1) * this.spans));
    return {
      norms: Array.from(cut(this.values), (value) => (value < 0 ? null : value)),
      steps: Array.from(cut(this.marks), (mark) => mark >>> 1),
      broken: Array.from(cut(this.marks), (mark) => (mark & 1) === 1),
    };
  }
}

function decode(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes.buffer;
}

/** Plotly reads tags in its labels. */
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const positive = (values) => values.filter((value) => value > 0);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const quantile = (values, share) => Float64Array.from(values).sort()[Math.round((values.length - 1) * share)];
const whole = (value) => value.toLocaleString("en");
const figure = (value) => (value === 0 ? "0" : value < 1e-3 || value >= 1e3 ? value.toExponential(2) : value.toPrecision(3));

function thinningNote(run, peaks) {
  const each = Math.ceil(run.records / peaks.spans);
  return each > 1 ? ` Each point is the highest of up to ${each} recorded steps.` : "";
}

function element(tag, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Plots

function plot(target, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: "#eef0f4", linecolor: "#cfd5de", zeroline: false, automargin: true, exponentformat: "e" };
  return Plotly.react(target, traces, {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#4b5666" },
    margin: { l: 50, r: 10, t: 24, b: 36 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...axis, title: { text: "step", standoff: 4 }, tickformat: "~f", ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...layout,
  }, { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]] });
}

function normAxis(traces) {
  const norms = positive(traces.filter((trace) => !trace.yaxis).flatMap((trace) => trace.y));
  if (!norms.length) return { type: "linear", rangemode: "nonnegative" };
  const decades = Math.log10(most(norms) / least(norms));
  return { type: "log", ...(decades > 1 && decades < 4 && { dtick: "D2" }), minorloglabels: "complete" };
}

function line(run, { steps, norms }) {
  return {
    x: steps, y: norms, name: plain(run.label), showlegend: runs.length > 1, legendgroup: run.label,
    mode: steps.length < 40 ? "lines+markers" : "lines", line: { color: run.colour, width: 1.4 }, marker: { size: 4 },
    hovertemplate: "step %{x}: %{y:.4g}",
  };
}

/** A norm that is not finite has no height, so it is marked along the top. */
const STRIP = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
function strip(steps, labels, name, colour) {
  return {
    x: steps, y: steps.map(() => 0.97), yaxis: "y2", name, text: labels, mode: "markers", showlegend: true,
    marker: { symbol: "x", size: 8, color: colour }, hovertemplate: "step %{x}, %{text}",
  };
}

function drawTotal() {
  const curves = runs.map((run) => run.total.curve("total"));
  const traces = runs.map((run, at) => line(run, curves[at]));
  for (const run of runs.filter((run) => run.total.names.includes("clipped"))) {
    const trace = line(run, run.total.curve("clipped"));
    traces.push({ ...trace, name: `${trace.name}, after clipping`, showlegend: true, line: { ...trace.line, dash: "dot" } });
  }
  const yaxis = normAxis(traces);
  const events = (wanted) => runs.flatMap((run, at) =>
    run.events.filter(([kind]) => kind === wanted).map(([, first, last]) => ({ run, first, last, ...curves[at] })));

  const tops = events("spike").flatMap(({ first, last, steps, norms }) => {
    let top = null;
    for (let at = firstFrom(steps, first); steps[at] <= last; at++) if (!top || norms[at] > top[1]) top = [steps[at], norms[at]];
    return top ? [top] : [];
  });
  traces.push({
    x: tops.map(([step]) => step), y: tops.map(([, norm]) => norm), name: badges.spike, mode: "markers", hoverinfo: "skip",
    showlegend: true, marker: { symbol: "circle-open", size: 11, color: MARKS.spike, line: { width: 2 } },
  });
  for (const kind of ["overflow", "nonfinite"]) {
    const found = events(kind);
    const labels = found.map(({ run, first, last }) => plain(run.label) + (last > first ? `, until step ${last}` : ""));
    traces.push(strip(found.map(({ first }) => first), labels, badges[kind], MARKS[kind]));
  }
  const shapes = events("nonfinite").filter(({ first, last }) => last > first).slice(0, 200).map(({ first, last }) => (
    { type: "rect", x0: first, x1: last, yref: "paper", y0: 0, y1: 1, fillcolor: MARKS.nonfinite, opacity: 0.08, line: { width: 0 } }));
  const longest = runs.reduce((a, b) => (b.records > a.records ? b : a));
  byId("total-note").textContent = `All gradients as one vector, without the loss scale.${thinningNote(longest, longest.total)}`;
  return plot(byId("total"), traces.filter((trace) => trace.x.length), { height: 270, yaxis, yaxis2: STRIP, shapes });
}

function firstFrom(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The powers of ten of each layer's norms, or of their ratio to its median. */
function powers(run) {
  return run.layers.names.map((name) => {
    const { norms } = run.layers.curve(name);
    const unit = state.relative ? quantile(positive(norms), 0.5) : 1;
    return norms.map((norm) => (norm > 0 ? Math.log10(norm / unit) : null));
  });
}

function drawHeat() {
  const { run, relative } = state;
  const curves = run.layers.names.map((name) => run.layers.curve(name));
  const all = runs.flatMap((each) => powers(each).flat()).filter((power) => power !== null);
  // All runs share one scale. Its low end ignores a few tiny norms, which would leave no contrast for the rest.
  const [zmin, zmax] = relative || !all.length ? [-1, 1] : [quantile(all, 0.01) - 0.01, most(all) + 0.01];
  const stride = zmax - zmin > 1.5 ? Math.ceil((zmax - zmin) / 6) : (zmax - zmin) / 4;
  const tickvals = [];
  for (let at = Math.ceil(zmin / stride); at * stride <= zmax; at++) tickvals.push(at * stride);
  const half = least(run.edges.slice(1).map((edge, at) => edge - run.edges[at])) / 2;
  const cells = { type: "heatmap", x: run.edges.map((edge) => edge - (run.records > run.layers.spans ? 0.5 : half)) };
  // The rows are numbered, because Plotly's category axes lose some names, such as __proto__.
  const labels = run.layers.names.map((name) => plain(name.length > 60 ? `…${name.slice(-59)}` : name));
  const labelled = [...labels.keys()].filter((at) => at % Math.ceil(labels.length / 45) === 0);
  const words = (norm, broken) => [norm === null ? "" : figure(norm), broken ? "not finite" : ""].filter(Boolean).join(", also ");
  const traces = [{
    ...cells, z: powers(run), zmin, zmax,
    colorscale: relative ? [[0, "#2463c9"], [0.5, "#f7f7f7"], [1, "#c46a00"]] : "Viridis",
    text: curves.map(({ norms, steps, broken }, row) =>
      norms.map((norm, at) => `${labels[row]}<br>step ${steps[at]}: ${words(norm, broken[at]) || "not recorded"}`)),
    hovertemplate: "%{text}<extra></extra>",
    colorbar: { thickness: 10, outlinewidth: 0, tickvals, ticktext: tickvals.map((power) => `${+(10 ** power).toPrecision(3)}${relative ? "×" : ""}`) },
  }, {
    // A finite norm in the same span keeps its colour, so an overflow hides no spike.
    ...cells, z: curves.map(({ norms, broken }) => norms.map((norm, at) => (broken[at] && norm === null ? 1 : null))),
    colorscale: [[0, MARKS.nonfinite], [1, MARKS.nonfinite]], showscale: false, hoverinfo: "skip",
  }];
  byId("heat-note").textContent = `Grey is zero or absent, and red is not finite.${thinningNote(run, run.layers)}`;
  return plot(byId("heat"), traces, {
    height: Math.min(Math.max(70 + 20 * curves.length, 150), 800), plot_bgcolor: "#dde1e7", margin: { l: 50, r: 10, t: 8, b: 36 },
    xaxis: { showgrid: false },
    yaxis: { tickvals: labelled, ticktext: labelled.map((at) => labels[at]), autorange: "reversed", showgrid: false },
  });
}

function drawParameter(name, cell) {
  const plots = element("div", cell, { className: "plots" });
  const curveBox = element("div", plots, { className: "curve" });
  const { histogram } = state.run.latest[state.run.rows.index.get(name)] ?? {};
  const histogramBox = histogram && element("div", plots, { className: "histogram" });

  const curves = runs.map((run) => run.rows.curve(name));
  const broken = curves.flatMap(({ steps, broken }, at) => steps.filter((_, span) => broken[span]).map((step) => [step, runs[at]]));
  const traces = runs.map((run, at) => line(run, curves[at]));
  traces.push(strip(broken.map(([step]) => step), broken.map(([, run]) => plain(run.label)), "not finite near here", MARKS.nonfinite));
  plot(curveBox, traces.filter((trace) => trace.x.length), { height: 250, yaxis: normAxis(traces), yaxis2: STRIP });
  if (!histogram) return;
  const bars = [["positive", "#2463c9"], ["negative", "#9db9e8"]].map(([side, color]) => ({
    type: "bar", name: side, x: Object.keys(histogram[side] ?? {}).map(Number), y: Object.values(histogram[side] ?? {}),
    marker: { color }, hovertemplate: "below 2^%{x}: %{y:,}",
  }));
  plot(histogramBox, bars, { height: 250, barmode: "stack", xaxis: { title: { text: `log₂ of the magnitude, step ${state.run.latestStep}`, standoff: 4 } } });
}

/** Every point is drawn, however many share a pixel, so a spike shows at this size too. */
function drawSparkline(name, cell) {
  const [width, height] = [440, 56];
  const pen = element("canvas", cell, { width, height }).getContext("2d");
  const curves = runs.map((run) => run.rows.curve(name));
  const [steps, norms] = [runs.flatMap((run) => [run.edges[0], run.edges.at(-1)]), positive(curves.flatMap((curve) => curve.norms))];
  const [first, last, low, high] = [least(steps), most(steps), Math.log10(least(norms)), Math.log10(most(norms))];
  const decades = Math.max(high - low, 1); // a steady norm should look steady
  const x = (step) => 2 + ((width - 4) * (step - first)) / (last - first || 1);
  const y = (norm) => (norm > 0 ? 3 + (height - 10) * (0.5 + ((high + low) / 2 - Math.log10(norm)) / decades) : height - 2);
  pen.lineWidth = 2;
  pen.lineJoin = pen.lineCap = "round";
  pen.fillStyle = `${MARKS.nonfinite}80`;
  curves.forEach((curve, at) => {
    pen.strokeStyle = runs[at].colour;
    pen.beginPath();
    curve.norms.forEach((norm, span) => {
      if (norm === null && curve.broken[span]) pen.fillRect(x(curve.steps[span]) - 1, 0, 2, height);
      if (norm === null) return;
      const point = [x(curve.steps[span]), y(norm)];
      if (curve.norms[span - 1] == null) pen.moveTo(...point);
      pen.lineTo(...point);
    });
    pen.stroke();
  });
}

// The table

const COLUMNS = [
  { title: "Name", key: "name" },
  { title: "Norm over time" },
  { title: "Elements", key: "numel", format: whole },
  { title: "Last norm", key: "norm", format: figure },
  { title: "Peak", key: "peak", format: figure },
  { title: "At step", key: "peakStep", format: String },
  { title: "Zeros", key: "zeroShare", format: (share) => `${+(100 * share).toFixed(1)}%` },
  { title: "Norm ÷ weight", key: "ratio", format: figure, optional: true },
];

/** A row for every name of any run, with this run's figures. */
function tableRows(run) {
  const names = new Set([run, ...runs].flatMap((each) => each.rows.names));
  return (run.table ??= [...names].map((name) => {
    const at = run.rows.index.get(name);
    const [latest, flags] = [run.latest[at] ?? {}, run.flags[at] ?? []];
    const { norms, steps } = run.rows.curve(name);
    const peak = most(norms.filter((norm) => norm !== null));
    return {
      ...latest, name, flags, peak, peakStep: peak > 0 ? steps[norms.indexOf(peak)] : NaN, zeroShare: latest.zeros / latest.numel,
      words: [name, ...flags.map((flag) => badges[flag])].join(" ").toLowerCase(),
    };
  }));
}

function matchingRows() {
  const terms = byId("search").value.toLowerCase().split(/[\s*]+/);
  const rows = tableRows(state.run).filter((row) => terms.every((term) => row.words.includes(term)));
  const { sort, descending } = state;
  if (!sort) return rows;
  const value = (row) => (Number.isFinite(row[sort]) ? row[sort] : -1);
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = sort === "name" ? (a, b) => collator.compare(a.name, b.name) : (a, b) => value(a) - value(b);
  return rows.sort((a, b) => (descending ? compare(b, a) : compare(a, b)));
}

function drawTable() {
  const { run } = state;
  const [all, rows, table] = [tableRows(run), matchingRows(), byId("parameters")];
  const columns = COLUMNS.filter(({ key, optional }) => !optional || all.some((row) => key in row));
  const [head, body] = [table.tHead.rows[0], table.tBodies[0]];
  body.querySelectorAll(".plots > div").forEach((box) => Plotly.purge(box));
  head.replaceChildren();
  body.replaceChildren();
  for (const { title, key } of columns) {
    const cell = element("th", head, state.sort === key ? { ariaSort: state.descending ? "descending" : "ascending" } : {});
    element("button", cell, { textContent: title, disabled: !key }).onclick = () => {
      Object.assign(state, { sort: key, descending: state.sort === key ? !state.descending : key !== "name" });
      drawTable();
    };
  }
  for (const row of rows.slice(0, state.shown)) addRow(body, row, columns);
  const moment = run.latestStep === null ? "" : ` Last figures are of step ${run.latestStep}.`;
  byId("table-note").textContent = `${whole(rows.length)} of ${whole(all.length)}. Click a row to enlarge its curve.${moment}${thinningNote(run, run.rows)}`;
  Object.assign(byId("more"), { hidden: rows.length <= state.shown, textContent: `Show more (${whole(rows.length - state.shown)} left)` });
}

function addRow(body, row, columns) {
  const tr = element("tr", body, { className: "row", tabIndex: 0, ariaExpanded: "false" });
  const first = element("td", tr);
  element("code", first, { textContent: row.name });
  for (const flag of row.flags) element("span", first, { className: `badge ${flag}`, textContent: badges[flag] });
  drawSparkline(row.name, element("td", tr));
  for (const { key, format } of columns.slice(2)) element("td", tr, { textContent: Number.isFinite(row[key]) ? format(row[key]) : "–" });
  tr.onkeydown = (event) => event.key === "Enter" && tr.click();
  tr.onclick = () => {
    const open = tr.ariaExpanded === "true";
    tr.ariaExpanded = String(!open);
    if (open) {
      tr.nextSibling.querySelectorAll(".plots > div").forEach((box) => Plotly.purge(box));
      tr.nextSibling.remove();
    } else {
      drawParameter(row.name, element("td", body.insertRow(tr.sectionRowIndex + 1), { colSpan: columns.length }));
    }
  };
}

// Controls

function offer(box, options, key) {
  box.replaceChildren();
  for (const [textContent, value] of options) {
    element("button", box, { textContent, ariaPressed: String(state[key] === value) }).onclick = () => {
      state[key] = value;
      drawChosen();
    };
  }
}

function drawChosen() {
  const choices = runs.length > 1 ? runs.map((run) => [run.label, run]) : [];
  document.querySelectorAll(".runs").forEach((box) => offer(box, choices, "run"));
  offer(byId("heat-scale"), [["Norm", false], ["Against its median", true]], "relative");
  drawTable();
  return drawHeat();
}

runs.forEach((run, at) => {
  for (const table of ["total", "rows", "layers"]) run[table] = new Peaks(run[table]);
  run.colour = document.querySelector(`.swatch[data-run="${at}"]`).style.background = COLOURS[at % COLOURS.length];
});
byId("search").oninput = () => {
  state.shown = PAGE;
  drawTable();
};
byId("more").onclick = () => {
  state.shown *= 3;
  drawTable();
};
Promise.all([drawTotal(), drawChosen()]).then(() => document.body.classList.add("drawn"));
