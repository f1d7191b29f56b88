// What all plots have in common: their colours, their axes, and one range of steps.

/** A colour of page.css, which has one set for each scheme. */
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const runVariable = (run) => `run-${run.at % 8}`;
const runColour = (run) => colour(runVariable(run));

/** Plotly reads tags in its labels. */
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const shortened = (name) => (name.length > 60 ? `…${name.slice(-59)}` : name);
const FONT = { family: getComputedStyle(document.body).fontFamily, size: 12 };

/** The wide plots share their margins, so that one step is one vertical line down the page. */
const MARGIN = (() => {
  const pen = Object.assign(element("canvas").getContext("2d"), { font: `${FONT.size}px ${FONT.family}` });
  const widths = runs.flatMap((run) => run.layers.names.map((name) => pen.measureText(name).width));
  return { l: Math.min(Math.max(most(widths) + 12, 72), 240), r: 76, t: 8, b: 24 };
})();

function plot(target, traces, { xaxis, yaxis, ...layout }, tools = false) {
  const axis = { gridcolor: colour("line"), linecolor: colour("edge"), zeroline: false, exponentformat: "e", fixedrange: true };
  return Plotly.react(target, traces, {
    font: { ...FONT, color: colour("soft") }, paper_bgcolor: colour("card"), plot_bgcolor: colour("card"),
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("edge"), font: { ...FONT, color: colour("ink") } },
    modebar: { bgcolor: colour("card"), color: colour("edge"), activecolor: colour("ink") },
    width: target.clientWidth, margin: { ...MARGIN }, showlegend: false, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...axis, ...xaxis }, yaxis: { ...axis, ...yaxis }, ...layout,
  }, {
    displaylogo: false, doubleClick: false, showTips: false, showAxisRangeEntryBoxes: false,
    ...(tools ? { modeBarButtons: [["toImage"]] } : { displayModeBar: false }),
  });
}

const listening = new WeakSet();

/** A plot over steps. Zooming it changes the state, and with that all the others. */
function stepPlot(target, traces, { xaxis, ...layout }, tools) {
  const [low, high] = state.range;
  const steps = { range: [low, high], fixedrange: false, tickformat: "d", hoverformat: "d", ...(high - low < 10 && { dtick: 1 }) };
  const drawn = plot(target, traces, { xaxis: { ...steps, ...xaxis }, ...layout }, tools);
  if (!listening.has(target)) {
    listening.add(target);
    target.on("plotly_doubleclick", showAll);
    target.on("plotly_relayout", (event) => {
      const moved = (axis) => Object.keys(event).some((key) => key.startsWith(`${axis}.range`));
      if (event["xaxis.autorange"]) showAll();
      else if (moved("xaxis")) change({ range: fitted(target.layout.xaxis.range) });
      if (moved("yaxis") && target.id === "heat") change({ layers: [...target.layout.yaxis.range] });
    });
  }
  return drawn;
}

/** A logarithmic axis that fits the points in range, and those just outside, to which the lines run. */
function logAxis(traces, headroom = 0.08) {
  const values = positive(traces.flatMap(({ x, y }) => y.slice(Math.max(firstFrom(x, state.range[0]) - 1, 0), firstFrom(x, state.range[1]) + 1)));
  if (!values.length) return { type: "linear", range: [-0.05, 1] };
  const [low, high] = [Math.log10(least(values)), Math.log10(most(values))];
  const decades = Math.max(high - low, 0.3);
  const slack = (decades - (high - low)) / 2;
  const range = [low - slack - 0.06 * decades, high + slack + headroom * decades];
  return { type: "log", range, ...logTicks(...range, 5) };
}

/** At most `count` round values between two powers of ten. */
function logTicks(low, high, count) {
  const powers = [];
  for (let power = Math.floor(low); power <= high; power++) powers.push(power);
  const among = (digits) => powers.flatMap((power) => digits.map((digit) => +`${digit}e${power}`))
    .filter((value) => low <= Math.log10(value) && Math.log10(value) <= high);
  const choices = [[1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8], [1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3]].map(among);
  const decades = among([1]);
  const stride = Math.ceil(decades.length / count);
  const tickvals = choices.find((values) => values.length <= count) ?? decades.filter((value) => Math.round(Math.log10(value)) % stride === 0);
  return { tickvals, ticktext: tickvals.map((value) => (value < 1e-3 || value >= 1e5 ? value.toExponential() : value < 1 ? String(value) : whole(value))) };
}

/** The chosen run is drawn in full colour, and the others fainter. */
function line(run, { steps, norms }) {
  return {
    x: steps, y: norms, name: plain(run.label), showlegend: runs.length > 1, opacity: run === state.run ? 1 : 0.5,
    mode: steps.filter(inRange).length < 70 ? "lines+markers" : "lines",
    line: { color: runColour(run), width: 1.4 }, marker: { size: 4 },
    hovertemplate: `step %{x}: %{y:.4g}<extra>${runs.length > 1 ? "%{fullData.name}" : ""}</extra>`,
  };
}

/** What has no height, such as a norm that is not finite, is marked along the top. */
const STRIP = () => ({ overlaying: "y", range: [0, 1], visible: false, fixedrange: true });
const SYMBOLS = { nonfinite: ["x", 0.97], overflow: ["x", 0.97], skipped: ["triangle-down", 0.91], audit: ["diamond", 0.97] };

function strip(kind, steps, labels) {
  const [symbol, height] = SYMBOLS[kind];
  return {
    x: steps, y: steps.map(() => height), yaxis: "y2", name: badges[kind], text: labels, mode: "markers", showlegend: true,
    marker: { symbol, size: 9, color: colour(kind) }, cliponaxis: false, hovertemplate: `step %{x}: ${badges[kind]}%{text}<extra></extra>`,
  };
}
