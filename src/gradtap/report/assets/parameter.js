// The pictures of one row of the table: its sparkline, and the plots that it opens.

const SMALL = { l: 56, r: 12, t: 6, b: 24 };

function captioned(parent, className, caption) {
  const frame = element("figure", parent, { className: `for-${className}` });
  element("figcaption", frame, { textContent: caption });
  return element("div", frame, { className });
}

function drawCurves(box, name, table, height) {
  const curves = runs.flatMap((run) => {
    const peaks = run.stretch(state.range)[table]?.rows;
    return peaks ? [{ run, ...peaks.curve(name) }] : [];
  });
  const traces = curves.map((curve) => line(curve.run, curve));
  const yaxis = logAxis(traces, 0.15);
  const broken = curves.flatMap(({ run, steps, broken }) => steps.filter((_, span) => broken[span]).map((step) => [step, run]));
  traces.push(strip("nonfinite", broken.map(([step]) => step), broken.map(([, run]) => ` near here, ${plain(run.label)}`)));
  return stepPlot(box, traces.filter((trace) => trace.x.length), { height, margin: { ...SMALL }, yaxis, yaxis2: STRIP() });
}

function drawHistogram(box, histogram) {
  const bars = [["positive", 1], ["negative", 0.45]].map(([side, opacity]) => ({
    type: "bar", name: side, x: Object.keys(histogram[side] ?? {}).map(Number), y: Object.values(histogram[side] ?? {}),
    opacity, marker: { color: runColour(state.run), line: { width: 0 } }, hovertemplate: `${side}, below 2^%{x}: %{y:,}<extra></extra>`,
  }));
  return plot(box, bars, { height: 200, margin: { ...SMALL, t: 24 }, barmode: "stack", showlegend: true, yaxis: { exponentformat: "SI" } });
}

/** Fills `plots`, which must be on the page. Its boxes stay, unless another run has other things to show. */
function drawParameter(name, plots) {
  const { run } = state;
  const { histogram } = run.latest[run.rows.index.get(name)] ?? {};
  const ratios = RATIOS.filter((ratio) => run.whole[ratio]);
  if (plots.dataset.run !== String(run.at)) {
    clearPlots(plots);
    plots.dataset.run = run.at;
    captioned(plots, "curve", "Norm");
    if (histogram) captioned(plots, "histogram", `log₂ of the magnitudes at step ${run.latestStep}`);
    for (const ratio of ratios) captioned(plots, ratio, MEASURES[ratio].title);
  }
  const box = (className) => plots.querySelector(`.${className}`);
  return Promise.all([
    drawCurves(box("curve"), name, "norm", 200),
    histogram && drawHistogram(box("histogram"), histogram),
    ...ratios.map((ratio) => drawCurves(box(ratio), name, ratio, 130)),
  ]);
}

function clearPlots(plots) {
  plots.querySelectorAll("figure > div").forEach((box) => Plotly.purge(box));
  plots.replaceChildren();
}

/** Every point is drawn, however many share a pixel, so a spike shows at this size too. */
function drawSparkline(name, canvas, colours) {
  const [width, height] = [400, 56];
  const pen = Object.assign(canvas, { width, height }).getContext("2d");
  const curves = [...runs.filter((run) => run !== state.run), state.run].map((run) => {
    const stretch = run.stretch(state.range);
    return { run, ...stretch.norm.rows.curve(name, ...stretch.spansIn(state.range)) };
  });
  const norms = positive(curves.flatMap((curve) => curve.norms));
  const [[first, last], low, high] = [state.range, Math.log10(least(norms)), Math.log10(most(norms))];
  const decades = Math.max(high - low, 1); // A steady norm should look steady.
  const x = (step) => 2 + ((width - 4) * (step - first)) / (last - first);
  const y = (norm) => (norm > 0 ? 3 + (height - 10) * (0.5 + ((high + low) / 2 - Math.log10(norm)) / decades) : height - 2);
  Object.assign(pen, { lineWidth: 2, lineJoin: "round", lineCap: "round", fillStyle: colours.nonfinite });
  for (const { run, norms, steps, broken } of curves) {
    Object.assign(pen, { strokeStyle: colours.runs[run.at], globalAlpha: run === state.run ? 1 : 0.35 });
    pen.beginPath();
    norms.forEach((norm, span) => {
      if (norm === null && broken[span]) pen.fillRect(x(steps[span]) - 1, 0, 3, 8);
      if (norm === null) return;
      const point = [x(steps[span]), y(norm)];
      if (norms[span - 1] == null) pen.moveTo(...point);
      pen.lineTo(...point);
    });
    pen.stroke();
  }
}
