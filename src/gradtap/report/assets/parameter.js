// The pictures of one row of the table: its sparkline, and the plots that it opens.

const SMALL = { l: 56, r: 12, t: 6, b: 24 };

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

function newPlots(parent) {
  const plots = element("div", parent, { className: "plots" });
  for (const className of ["curve", "histogram", ...RATIOS]) {
    const frame = element("figure", plots, { className: `for-${className}` });
    element("figcaption", frame, { textContent: MEASURES[className]?.title ?? "Norm" });
    element("div", frame, { className });
  }
}

/** A plot is there if any run has it, so that choosing another run moves nothing. */
function drawParameter(name, plots) {
  const box = (className) => plots.querySelector(`.${className}`);
  const histogramOf = (run) => run.latest[run.rows.index.get(name)]?.histogram;
  const [histogram, hasHistogram] = [histogramOf(state.run), runs.some(histogramOf)];
  box("for-histogram").hidden = !hasHistogram;
  for (const ratio of RATIOS) box(`for-${ratio}`).hidden = !hasRatio(ratio);
  setText(box("histogram").previousSibling, histogram ? `log₂ of the magnitudes at step ${state.run.latestStep}` : "This run has no histogram");
  return Promise.all([
    drawCurves(box("curve"), name, "norm", 200),
    hasHistogram && drawHistogram(box("histogram"), histogram ?? {}),
    ...RATIOS.filter(hasRatio).map((ratio) => drawCurves(box(ratio), name, ratio, 130)),
  ]);
}

const clearPlots = (parent) => parent.querySelectorAll("figure > div").forEach((box) => Plotly.purge(box));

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
