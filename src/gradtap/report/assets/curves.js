// The total norm with its findings, and the other figures that a log holds once a step.

/** Rings around the tops of the spikes, the highest first, labelled with where they came from. */
function spikeRings(curves) {
  const tops = eventsOf("spike").filter(({ inTotal }) => inTotal).flatMap(({ run, first, last, words }) => {
    const { steps, norms } = curves[run.at];
    let top = null;
    for (let at = firstFrom(steps, first); steps[at] <= last; at++) if (!top || norms[at] > top.norm) top = { step: steps[at], norm: norms[at], words };
    return top ? [top] : [];
  }).sort((a, b) => b.norm - a.norm);
  return withLabels({
    x: tops.map(({ step }) => step), y: tops.map(({ norm }) => norm), name: badges.spike, showlegend: true, hoverinfo: "skip",
    mode: "markers", marker: { symbol: "circle-open", size: 12, color: colour("spike"), line: { width: 2 } },
  }, tops.map(({ words }) => words), "spike");
}

function eventStrip(kind) {
  const events = eventsOf(kind);
  const hovers = events.map(({ run, first, last, words }) => hoverWords(run, last > first && `until step ${last}`, words));
  const trace = strip(kind, events.map(({ first }) => first), hovers);
  return kind === "nonfinite" ? withLabels(trace, events.map(({ words }) => words), kind) : trace;
}

function drawTotal() {
  const stretches = runs.map((run) => run.stretch(state.range));
  const curves = stretches.map(({ total }) => total.curve("total"));
  const clipped = runs.filter((run) => run.total.index.has("clipped")).map((run) => {
    const trace = line(run, stretches[run.at].total.curve("clipped"));
    return { ...trace, name: "after clipping", showlegend: run === state.run, mode: "lines", line: { ...trace.line, dash: "dot" } };
  });
  const lines = [...runs.map((run) => line(run, curves[run.at])), ...clipped];
  const marks = [eventStrip("nonfinite"), spikeRings(curves), ...["overflow", "skipped", "audit"].map(eventStrip)];
  const chosen = stretches[state.run.at];
  setText(byId("total-note"), `All gradients as one vector, without the loss scale. Drag to zoom.${chosen.note(chosen.total)}`);
  const showlegend = byId("total").clientWidth > 600; // It would take half of a narrow plot.
  const layout = { height: 205, margin: { ...MARGIN, t: showlegend ? 28 : MARGIN.t }, showlegend, yaxis: logAxis(lines, 0.25), shapes: bands() };
  return markedPlot(byId("total"), [...lines, ...marks], layout, true);
}

onChange(["run", "range", "screen"], drawTotal);

/** The micro-batches that stood out, and those that were the first not to be finite. */
function largestMarks(curves) {
  const { steps, values, words, standOut = [] } = curves.find(({ run }) => run === state.run) ?? {};
  const named = [...standOut].sort((a, b) => values[b] - values[a]);
  const high = {
    x: named.map((at) => steps[at]), y: named.map((at) => values[at]), name: "stands out", mode: "markers", hoverinfo: "skip",
    marker: { size: 7, color: colour("spike") },
  };
  const [broken, overflowed] = ["nonfinite", "overflow"].map((kind) => {
    const events = eventsOf(kind).filter(({ brokenIn }) => brokenIn);
    const trace = strip(kind, events.map(({ first }) => first), events.map(({ run, brokenIn }) => hoverWords(run, `first in ${brokenIn}`)));
    return kind === "nonfinite" ? withLabels(trace, events.map(({ brokenIn }) => brokenIn), kind) : trace;
  });
  return [broken, withLabels(high, named.map((at) => words[at]), "spike"), overflowed];
}

function brokenMarks(curves) {
  const points = curves.flatMap(({ run, broken }) => broken.map((step) => ({ run, step })));
  return [strip("nonfinite", points.map(({ step }) => step), points.map(({ run }) => hoverWords(run)))];
}

const figureNames = () => [...new Set(runs.flatMap((run) => run.whole.signals.figures ?? []).map(({ name }) => name))];
const chosenFigure = () => (figureNames().includes(state.figure) ? state.figure : figureNames()[0]);

const DASHES = ["solid", "dash", "dot", "dashdot"];
/** By the id of the plot, what differs from a small one with a logarithmic axis. */
const SIGNALS = {
  loss: { height: 170, axis: fittingAxis, hasBands: true },
  lr: { axis: linearAxis, hasGroups: true },
  figures: { height: 150, axis: fittingAxis, isChosen: ({ name }) => name === chosenFigure(), keys: ["figure"] },
  largest: { height: 140, headroom: 0.4, marks: largestMarks },
  clip: {},
  noise: {},
  lossScale: { shape: "hv" },
};

function drawSignal(id, { height = 120, headroom = 0.15, axis = logAxis, marks = brokenMarks, isChosen = () => true, shape, hasBands, hasGroups }) {
  if (!showSection(byId(id), runs.some((run) => run.whole.signals[id]))) return null;
  const curves = runs.flatMap((run) => (run.stretch(state.range).signals[id] ?? []).filter(isChosen).map((curve, at) => ({ ...curve, run, at })));
  const lines = curves.map(({ run, at, name, steps, values, words }) => {
    const trace = line(run, { steps, norms: values });
    Object.assign(trace.line, { shape, dash: DASHES[at % DASHES.length] });
    if (words) Object.assign(trace, { text: words, hovertemplate: trace.hovertemplate.replace("%{y:.4g}", "%{y:.3g}×, %{text}") });
    if (hasGroups && name) trace.hovertemplate = trace.hovertemplate.replace("<extra>", `, ${name}<extra>`);
    return trace;
  });
  return markedPlot(byId(id), [...lines, ...marks(curves)], { height, yaxis: axis(lines, headroom), shapes: hasBands ? bands() : [] }, hasBands);
}

for (const [id, signal] of Object.entries(SIGNALS)) onChange(["run", "range", "screen", ...(signal.keys ?? [])], () => drawSignal(id, signal));
