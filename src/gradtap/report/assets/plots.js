// What all plots have in common: their colours, their axes, and one range of steps.

/** A colour of page.css, which has one set for each scheme. */
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const runVariable = (run) => `run-${run.at % 8}`;
const runColour = (run) => colour(runVariable(run));

/** Plotly reads tags in its labels. */
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const FONT = { family: getComputedStyle(document.body).fontFamily, size: 12 };
const ruler = Object.assign(element("canvas").getContext("2d"), { font: `${FONT.size}px ${FONT.family}` });
const widthOf = (text) => ruler.measureText(text).width;

/** The end of a name tells most. It is cut after a dot if it can be. */
function shortened(name, width) {
  if (widthOf(name) <= width) return name;
  let end = name.slice(-80);
  while (end.length > 1 && widthOf(`…${end}`) > width) end = end.slice(1);
  return `…${name.at(-end.length - 1) === "." ? end : end.replace(/^[^.]*\.(?=.*\D)/, "")}`;
}

/** The wide plots share their margins, so that one step is one vertical line down the page. */
const MARGIN = { l: 0, r: 0, t: 8, b: 24 };

onChange(["screen"], () => {
  const [names, width] = [runs.flatMap((run) => [...run.layers.names, ...run.modules.names]), byId("total").clientWidth];
  MARGIN.l = Math.max(Math.ceil(most(names.map((name) => widthOf(shortened(name, 48 + width / 12))))) + 12, 64);
  MARGIN.r = 56;
});

function plot(target, traces, { xaxis, yaxis, ...layout }, tools = false) {
  const axis = { gridcolor: colour("line"), linecolor: colour("edge"), zeroline: false, exponentformat: "e", fixedrange: true };
  target.style.height = `${layout.height}px`;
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

/** The points in range, and those just outside, to which the lines run. */
const valuesInRange = (traces) => traces.flatMap(({ x, y }) => y.slice(Math.max(firstFrom(x, state.range[0]) - 1, 0), firstFrom(x, state.range[1]) + 1));

function linearAxis(traces, headroom) {
  const values = valuesInRange(traces);
  const [low, high] = values.length ? [least(values), most(values)] : [0, 1];
  const span = high - low || Math.abs(high) || 1;
  return { type: "linear", range: [low - 0.06 * span, high + headroom * span], nticks: 6 };
}

/** For a figure that may have any sign. One that spans decades would be flat but for its top. */
function fittingAxis(traces, headroom) {
  const values = valuesInRange(traces);
  return (least(values) > 0 && most(values) > 30 * least(values) ? logAxis : linearAxis)(traces, headroom);
}

function logAxis(traces, headroom) {
  const values = positive(valuesInRange(traces));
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
    x: steps, y: norms, name: plain(run.label), showlegend: false, opacity: run === state.run ? 1 : 0.5,
    mode: steps.filter(inRange).length < 70 ? "lines+markers" : "lines",
    line: { color: runColour(run), width: 1.4 }, marker: { size: 4 },
    hovertemplate: `step %{x}: %{y:.4g}<extra>${runs.length > 1 ? "%{fullData.name}" : ""}</extra>`,
  };
}
