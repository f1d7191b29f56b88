// The total norm with its findings, and the other figures that a log holds once a step.

function eventsOf(kind) {
  return runs.flatMap((run) => run.events.filter((event) => event.kind === kind).map((event) => ({ ...event, run })));
}

/** Rings around the tops of the spikes, with the rank and the micro-batch beside them while there is room. */
function spikeRings(curves) {
  const tops = eventsOf("spike").flatMap(({ run, first, last, words }) => {
    const { steps, norms } = curves[run.at];
    let top = null;
    for (let at = firstFrom(steps, first); steps[at] <= last; at++) if (!top || norms[at] > top.norm) top = { step: steps[at], norm: norms[at], words };
    return top ? [top] : [];
  });
  const middle = (state.range[0] + state.range[1]) / 2;
  return {
    x: tops.map(({ step }) => step), y: tops.map(({ norm }) => norm), name: badges.spike, showlegend: true, hoverinfo: "skip",
    mode: tops.filter(({ step }) => inRange(step)).length <= 4 ? "markers+text" : "markers",
    text: tops.map(({ words }) => words), textposition: tops.map(({ step }) => (step > middle ? "middle left" : "middle right")),
    textfont: { color: colour("spike-ink") }, marker: { symbol: "circle-open", size: 12, color: colour("spike"), line: { width: 2 } },
  };
}

function drawTotal() {
  const stretches = runs.map((run) => run.stretch(state.range));
  const curves = stretches.map(({ total }) => total.curve("total"));
  const traces = runs.map((run) => line(run, curves[run.at]));
  for (const run of runs.filter((run) => run.total.index.has("clipped"))) {
    const trace = line(run, stretches[run.at].total.curve("clipped"));
    traces.push({ ...trace, name: `${trace.name}, after clipping`, showlegend: true, mode: "lines", line: { ...trace.line, dash: "dot" } });
  }
  const yaxis = logAxis(traces, 0.2);
  traces.push(spikeRings(curves));
  for (const kind of ["overflow", "nonfinite", "skipped", "audit"]) {
    const events = eventsOf(kind);
    const labels = events.map(({ run, first, last, words }) =>
      [last > first && `until step ${last}`, words, runs.length > 1 && run.label].filter(Boolean).map((part) => `, ${plain(part)}`).join(""));
    traces.push(strip(kind, events.map(({ first }) => first), labels));
  }
  const shapes = ["nonfinite", "skipped"].flatMap(eventsOf).filter(({ first, last }) => last > first).slice(0, 200).map(({ kind, first, last }) => (
    { type: "rect", x0: first, x1: last, yref: "paper", y0: 0, y1: 1, fillcolor: colour(kind), opacity: 0.1, line: { width: 0 } }));
  const chosen = stretches[state.run.at];
  byId("total-note").textContent = `All gradients as one vector, without the loss scale. Drag to zoom.${chosen.note(chosen.total)}`;
  const layout = { height: 250, margin: { ...MARGIN, t: 28 }, showlegend: true, yaxis, yaxis2: STRIP(), shapes };
  return stepPlot(byId("total"), traces.filter((trace) => trace.x.length), layout, true);
}

follow(["run", "range", "screen"], drawTotal);

function drawSignal(name) {
  const having = runs.filter((run) => run.signals[name]);
  const traces = having.map((run) => {
    const { steps, values, words } = run.signals[name];
    const trace = line(run, { steps, norms: values });
    if (name === "lossScale") trace.line.shape = "hv";
    return words ? { ...trace, text: words, hovertemplate: trace.hovertemplate.replace("%{y:.4g}", "%{y:.3g}×, %{text}") } : trace;
  });
  const yaxis = logAxis(traces, 0.2);
  const { steps, values, words, standOut = [] } = state.run.signals[name] ?? {};
  const named = standOut.filter((at) => inRange(steps[at])).sort((a, b) => values[b] - values[a]).slice(0, 4);
  const middle = (state.range[0] + state.range[1]) / 2;
  traces.push({
    x: named.map((at) => steps[at]), y: named.map((at) => values[at]), text: named.map((at) => words[at]), mode: "markers+text",
    textposition: named.map((at) => (steps[at] > middle ? "middle left" : "middle right")), hoverinfo: "skip",
    textfont: { color: colour("spike-ink") }, marker: { size: 7, color: colour("spike") },
  });
  return stepPlot(byId(name), traces.filter((trace) => trace.x.length), { height: 120, yaxis });
}

for (const { id } of byId("signals").querySelectorAll(".signal > div[id]")) {
  if (runs.some((run) => run.signals[id])) follow(["run", "range", "screen"], () => drawSignal(id));
  else byId(id).parentElement.remove();
}
if (!byId("signals").querySelector(".signal")) byId("signals").remove();
